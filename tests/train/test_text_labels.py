"""Classifiers of text."""

import json

import onnxruntime
import pytest
import torch
import transformers as hf

import pyfact
from pyfact.train.pretrained.text_models import context_length
from tests import words, zoo
from tests.train.conftest import metrics_of, run_pyfact, write_table

SIZES = zoo.SIZE | zoo.TEXT | zoo.NO_DROPOUT
MARKS = {"w1": "good", "w2": "bad", "w3": "émeu"}
TEXTS = [" ".join([f"w{20 + index}"] * (index % 4) + [mark] * 2) for index in range(12) for mark in MARKS]
OPTIONS = "--method", "lora-all", "--lr", 0.02, "--epochs", 5, "--batch-size", 8, "--precision", "fp32"


def saved(model, folder):
    zoo.redraw(model).save_pretrained(folder)
    tokenizer = words.tokenizer()
    tokenizer.unk_token = "<unk>"
    tokenizer.save_pretrained(folder)
    return folder


def predictions(printed):
    return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It has no pooler, as a masked language model's checkpoint has none."""
    return saved(hf.BertForMaskedLM(hf.BertConfig(**SIZES)), tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    rows = [(text, MARKS[text[-2:]]) for text in TEXTS]
    return write_table(tmp_path_factory.mktemp("reviews") / "reviews.csv", "text,label", rows)


@pytest.fixture(scope="module")
def text_run(bert, reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "run"
    run_pyfact("finetune", "--model", bert, "--data", reviews, "--out", folder, *OPTIONS)
    return folder


def test_a_run_has_the_scores_and_pictures_of_images(text_run, command, tmp_path):
    metrics = metrics_of(text_run)
    assert (metrics["accuracy"], metrics["balanced_accuracy"], set(metrics["per_class"])) == (1, 1, {*MARKS.values()})
    assert (text_run / "confusion.png").exists() and (text_run / "curves.png").exists()
    table = write_table(tmp_path / "t.csv", "text,label", [("w1 w1 w1", "bad"), ("w20 w21 w2 w2", "bad")])
    (wrong,) = json.loads(command("evaluate", text_run, "--data", table))["wrong"]
    assert (wrong["text"], wrong["place"], wrong["predicted"]) == ("w1 w1 w1", f"{table}, line 2", "good")


def test_a_prediction_keeps_its_place_and_does_not_depend_on_its_company(command, text_run, tmp_path):
    texts = ["w2 w2", "w21 " * 9 + "w1 w1", "w3 " * 50 + "w3", "w2 w2"]
    table = write_table(tmp_path / "t.csv", "id,text", enumerate(texts))
    together = predictions(command("predict", text_run, table, "--format", "json", "--top-k", 3))
    assert [row["text"] for row in together] == texts and "1 of 4 rows are longer than 32 tokens" in command.notes
    (alone,) = predictions(command("predict", text_run, "--text", texts[0], "--format", "json", "--top-k", 3))
    assert alone["labels"][0] == "bad"
    assert together[0]["probabilities"] == pytest.approx(alone["probabilities"], abs=2e-6)


def test_text_that_the_tokenizer_cannot_read_is_counted(command, text_run):
    command("predict", text_run, "--text", "w1 w1 w2 w2 wx", "--text", "w1 良い 本")
    assert "1 of 2 rows have much that the tokenizer does not know" in command.notes


@pytest.mark.slow_if(target=["onnx"])
@pytest.mark.parametrize("target", ["merged", "lora", "onnx"])
def test_an_export_gives_the_same_probabilities(target, command, text_run, tmp_path):
    texts = ["w1 w2 </s>", "w21 w3 w1 w2 w9 w4 w4", "w5"]
    options = [part for text in texts for part in ("--text", text)]
    expected = predictions(command("predict", text_run, *options, "--format", "json"))
    command("export", text_run, "--to", target, "--out", tmp_path)
    inputs = hf.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    if target == "onnx":
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        logits = torch.tensor(session.run(["logits"], {name: tensor.numpy() for name, tensor in inputs.items()})[0])
    else:
        logits = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits
    best, classes = logits.softmax(1).max(1)
    assert [[hf.AutoConfig.from_pretrained(tmp_path).id2label[int(c)]] for c in classes] == [
        e["labels"] for e in expected
    ]
    assert best.tolist() == pytest.approx([row["probabilities"][0] for row in expected], abs=1e-4)


def test_several_labels_on_a_decoder(finetune, command, tmp_path):
    model = saved(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"pad_token_id": None})), tmp_path / "llama")
    labels = {"w1": "a;b", "w2": "b", "w3": ""}
    table = write_table(tmp_path / "t.csv", "text,labels", [(text, labels[text[-2:]]) for text in TEXTS])
    _, metrics = finetune(table, "--model", model, "--balance", *OPTIONS)
    assert metrics["mean_average_precision"] == metrics["accuracy"] == 1
    found = predictions(command("predict", tmp_path / "run", "--text", "w21 w1 w1", "--text", "w3", "--format", "json"))
    assert [sorted(row["labels"]) for row in found] == [["a", "b"], []]


def test_going_on_adds_a_class_and_the_librarys_adapter_is_served(finetune, command, text_run, bert, tmp_path):
    rows = [
        (f"w{index} {mark} {mark}", name) for index in range(20, 26) for mark, name in (("w1", "good"), ("w4", "new"))
    ]
    table = write_table(tmp_path / "t.csv", "text,label", rows)
    line, metrics = finetune(table, "--from", text_run, "--model", bert, *OPTIONS)
    assert list(metrics["per_class"]) == ["bad", "good", "émeu", "new"] and "trained without texts of bad" in line
    model = pyfact.load_adapter(hf.AutoModelForSequenceClassification.from_pretrained(bert), text_run)
    pyfact.save_adapter(model, tmp_path / "own", metadata={})
    assert command("predict", tmp_path / "own", "--text", "w3") == command("predict", text_run, "--text", "w3")


@pytest.mark.parametrize("column", ["label", "labels"])
def test_a_new_head_starts_at_the_frequencies_of_the_classes(column, finetune, command, bert, tmp_path):
    rows = [(f"w{index}", "b" if index % 4 else "a", "train" if index < 8 else "test") for index in range(10)]
    finetune(write_table(tmp_path / "t.csv", f"text,{column},split", rows), "--model", bert, "--lr", 0)
    (found,) = predictions(command("predict", tmp_path / "run", "--text", "w1", "--top-k", 2, "--format", "json"))
    assert (found["labels"], found["probabilities"]) == (["b", "a"], pytest.approx([0.75, 0.25], abs=1e-5))


def test_the_head_learns_as_fast_from_small_features(finetune, reviews, tmp_path):
    """As a sentence encoder's pooler gives."""
    losses = []
    for size in (1, 0.1):
        torch.manual_seed(0)
        model = zoo.redraw(hf.BertModel(hf.BertConfig(**SIZES)))
        for parameter in model.pooler.parameters():
            parameter.detach().mul_(size / 2)
        model.save_pretrained(tmp_path / "base")
        words.tokenizer().save_pretrained(tmp_path / "base")
        _, metrics = finetune(reviews, "--model", tmp_path / "base", "--epochs", 6, "--overwrite")
        losses.append(metrics["history"][-1]["loss"])
    assert losses[1] < 1.3 * losses[0] < 0.9


def test_robertas_context_is_what_it_can_read():
    model = hf.RobertaModel(hf.RobertaConfig(**SIZES | {"pad_token_id": 1}))
    assert model(torch.full((1, context_length(model)), 5))[0].shape[1] == 30
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 31), 5))
