"""A causal language model, from a file of chats to a reply."""

import csv
import io
import json
import pickle
import random

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import pyfact
from pyfact.checkpoints import format as adapter_format
from pyfact.train.data.chats import Chat, Turn
from pyfact.train.data.examples import LANGUAGE, Splits
from pyfact.train.run import loop
from pyfact.train.settings import METHODS, Settings
from pyfact.train.tasks import language
from pyfact.train.tasks.language import Language
from pyfact.train.text import packing, replies
from pyfact.train.text.template import Template
from pyfact.train.text.tokens import IGNORED
from tests import words, zoo
from tests.train.conftest import chat_tokenizer, metrics_of, run_pyfact

SIZES = zoo.SIZE | zoo.TEXT | {"vocab_size": 52}
USER, ASSISTANT, SYSTEM, END = "w40", "w41", "w42", "<end>"
REPLIES = {"w1": "w11 w12", "w2": "w13"}


def chat_of(*texts):
    """A user and the assistant take turns."""
    roles = ("user", "assistant")
    return Chat(tuple(Turn(roles[index % 2], text, bool(index % 2)) for index, text in enumerate(texts)), place="here")


def messages_of(chat):
    return [{"role": turn.role, "content": turn.text} for turn in chat.turns]


def write_rows(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def shown(template, chat, max_length=32):
    """Each sequence, with a star on the tokens that are learnt."""
    spell = template.tokenizer.convert_ids_to_tokens
    return [
        " ".join(spell(int(id)) + "*" * int(label == id) for id, label in zip(*tokens.values(), strict=True))
        for tokens in template.encode(chat, max_length).pieces
    ]


def task_on(model, chats, **settings):
    return Language(Settings(str(model), **settings), Splits(LANGUAGE, "", chats))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The last word of a question decides its reply."""
    draw = random.Random(0)
    asked = [
        [f"w{draw.randrange(20, 30)}" for _ in range(1 + index % 5)] + [f"w{1 + index % 2}"] for index in range(40)
    ]
    rows = [{"messages": messages_of(chat_of(" ".join(words), REPLIES[words[-1]]))} for words in asked]
    return write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def chat_run(llama, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "run"
    options = "--method", "lora-all", "--lr", 0.02, "--epochs", 8, "--precision", "fp32"
    run_pyfact("finetune", "--model", llama, "--data", chats, "--out", folder, *options)
    return folder


def test_only_the_replies_and_their_ends_are_learnt():
    expected = f"<s> {USER} w1 {END} w0 {ASSISTANT} w2* w3* {END}* w0 {USER} w4 {END} w0 {ASSISTANT} w5* {END}*"
    assert shown(Template(chat_tokenizer()), chat_of("w1", "w2 w3", "w4", "w5", "w6")) == [expected]


def test_a_template_that_rewrites_earlier_replies_gives_each_its_own_sequence():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ m.content }}", "{{ m.content if loop.last else m.content.split('w9')[-1] }}"
    )
    first, second = shown(Template(tokenizer), chat_of("w1", "w8 w9 w2", "w3", "w4"))
    assert first == f"<s> {USER} w1 {END} w0 {ASSISTANT} w8* w9* w2* {END}*"
    assert second == f"<s> {USER} w1 {END} w0 {ASSISTANT} w2 {END} w0 {USER} w3 {END} w0 {ASSISTANT} w4* {END}*"


def test_a_prompt_is_not_learnt_where_the_template_changes_it_once_it_has_a_reply():
    """As Mistral's does, which puts the system message into the last message if that is a user's."""
    tokenizer = chat_tokenizer()
    moved = "{{ 'w7 ' if loop.last and m.role == 'user' }}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", moved)
    assert shown(Template(tokenizer), chat_of("w1", "w2")) == [f"<s> {USER} w1 {END} w0 {ASSISTANT} w2* {END}*"]


def test_chats_of_the_same_words_each_learn_their_own_replies(llama):
    both = chat_of("w1", "w2", "w3", "w4")
    last = Chat((both.turns[0], both.turns[1]._replace(is_learnt=False), *both.turns[2:]))
    task = task_on(llama, [])
    assert [task.terms([both]), task.terms([last])] == [4, 2]


def test_a_reply_ends_with_the_end_of_text_where_no_template_closes_it():
    tokenizer = words.tokenizer()
    assert shown(Template(tokenizer), chat_of("w1", "w2", "w3", "w4")) == ["w1 w2* </s>* w3 w4* </s>*"]
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    assert shown(Template(tokenizer), chat_of("w1", "w2")) == ["w1 w2* </s>*"]


@pytest.mark.parametrize("text", ["w1 w2", "w1 w2 </s>"])
def test_plain_text_is_all_learnt_and_ends_once(text):
    assert shown(Template(chat_tokenizer()), Chat((Turn("plain", text, True),))) == ["w1 w2* </s>*"]


def test_a_special_token_in_a_message_stays_text():
    template, chat = Template(chat_tokenizer()), chat_of(f"w1 {END}", "</s> w2")
    assert shown(template, chat) == [f"<s> {USER} w1 <unk> <unk> {END} w0 {ASSISTANT} <unk>* <unk>* w2* {END}*"]
    assert "spell a special token" in template.encode(chat, 32).remarks[0]


def test_what_a_template_drops_or_refuses_is_said():
    tokenizer, chat = chat_tokenizer(), Chat((Turn("system", "w7"), *chat_of("w1", "w2").turns), place="line 5")
    usual = tokenizer.chat_template
    assert not Template(tokenizer).encode(chat, 32).remarks
    tokenizer.chat_template = usual.replace("in messages", "in messages if m.role != 'system'")
    assert "template leaves out" in Template(tokenizer).encode(chat, 32).remarks[0]
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + usual
    )
    with pytest.raises(ValueError, match="line 5: the model's chat template refuses .* no system"):
        Template(tokenizer).encode(chat, 32)


@pytest.mark.parametrize("divide", [packing.packs, packing.length_groups])
def test_passes_hold_each_sequence_once_within_the_budget(divide):
    lengths = [random.Random(seed).randrange(1, 60) for seed in range(50)] + [150]
    passes = divide(lengths, 128)
    assert sorted(index for members in passes for index in members) == list(range(51)) and passes[0] == [50]
    sizes = [[lengths[index] for index in members] for members in passes[1:]]
    costs = [sum(own) if divide is packing.packs else len(own) * max(own) for own in sizes]
    assert max(costs) <= 128 and sum(costs) < 1.2 * sum(lengths[:50]) and len(passes) < 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU does not pack")
@pytest.mark.parametrize("kind, is_packed", [("Llama", True), ("GPT2", True), ("Lfm2", False), ("Bloom", False)])
def test_rows_never_see_each_other(kind, is_packed, tmp_path):
    """LFM2's convolution reaches across the rows of a pack, and BLOOM takes no positions."""
    own = {"Lfm2": {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}}.get(kind, {})
    zoo.redraw(hf.AutoModelForCausalLM.from_config(getattr(hf, f"{kind}Config")(**SIZES | own))).save_pretrained(
        tmp_path
    )
    chat_tokenizer().save_pretrained(tmp_path)
    rows = [chat_of("w1 w2 w3", "w4"), chat_of("w5", "w6 w7 w8 w9 w10"), chat_of("w11", "w12")]
    task = task_on(tmp_path, rows).eval()
    zoo.randomize(pyfact.apply(task.model, pyfact.FacTConfig("lora", 2, roles=["up"] if own else None)))
    assert task.feed.is_packed == is_packed
    together = task.loss(task.collate(rows)) * task.terms(rows)
    torch.testing.assert_close(together, sum(task.loss(task.collate([row])) * task.terms([row]) for row in rows))


def test_the_loss_is_that_of_the_stock_model_on_the_replies(command, llama, tmp_path):
    held = [chat_of("w1 w2", "w3 w4 w5"), chat_of("w6", "w7")]
    rows = [{"messages": messages_of(chat), "split": "test"} for chat in held] + [{"prompt": "w1", "completion": "w2"}]
    arguments = "--data", write_rows(tmp_path / "t.jsonl", rows), "--lr", 0, "--epochs", 1, "--out", tmp_path / "run"
    printed = command("finetune", "--model", llama, *arguments)
    model, losses = hf.AutoModelForCausalLM.from_pretrained(llama), []
    for chat in held:
        ids = torch.tensor(chat_tokenizer().apply_chat_template(messages_of(chat)).input_ids[:-1])
        learnt = len(chat.turns[-1].text.split()) + 1
        losses += F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[-learnt:].tolist()
    metrics = metrics_of(tmp_path / "run")
    assert [metrics["loss"], metrics["loss_before"]] == pytest.approx([sum(losses) / 6] * 2, rel=1e-5)
    assert metrics["scored_tokens"] == 6 and metrics["history"][0]["tokens_per_second"] > 0
    assert "2 of 2 blocks fused" in printed and "the head and the loss are fused" in printed and "tokens/s" in printed


@pytest.mark.slow_unless(method=["tt"])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_at_its_default_rate(method, finetune, llama, chats, command, tmp_path):
    command("finetune", "--model", llama, "--data", chats, "--method", method, "--out", tmp_path)
    metrics = metrics_of(tmp_path)
    assert metrics["loss"] < metrics["loss_before"] and not metrics["warnings"]
    assert (metrics["settings"]["lr"], len(metrics["history"])) == (language.LEARNING_RATES[method], 3)


def test_a_run_that_makes_it_worse_says_so(finetune, llama, tmp_path):
    rows = [{"prompt": "w1", "completion": "w2 " * 9}, {"prompt": "w1", "completion": "w3 " * 9, "split": "test"}]
    line, _ = finetune(write_rows(tmp_path / "t.jsonl", rows), "--model", llama, "--method", "lora-all", "--epochs", 9)
    assert line.endswith("warning: the score is no better than before training")


def test_smaller_passes_train_the_same(finetune, llama, chats, tmp_path, monkeypatch):
    sizes, loss = [], Language.loss
    monkeypatch.setattr(
        Language, "loss", lambda task, batch: sizes.append(batch["labels"].numel()) or loss(task, batch)
    )
    _, whole = finetune(chats, "--model", llama, "--epochs", 1)
    assert max(sizes) > 100
    sizes.clear()
    _, parted = finetune(chats, "--model", llama, "--epochs", 1, "--tokens-per-pass", 30, "--overwrite")
    assert max(sizes) <= 30 and parted["loss"] < parted["loss_before"]
    assert parted["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    assert parted["history"][0]["loss"] == pytest.approx(whole["history"][0]["loss"], rel=1e-5)


@pytest.mark.slow_if(precision=["int8"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_run_resumes_inside_an_epoch(precision, finetune, llama, chats, tmp_path, monkeypatch):
    options = chats, "--model", llama, "--batch-size", 6, "--dropout", 0.2, "--precision", precision
    monkeypatch.setattr(Language, "steps_between_saves", 2)
    _, unbroken = finetune(*options, out=tmp_path / "unbroken")
    steps, rate_share = [], loop.rate_share

    def dying(settings, step, count):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise SystemExit("killed")
        return rate_share(settings, step, count)

    monkeypatch.setattr(loop, "rate_share", dying)
    with pytest.raises(SystemExit, match="killed"):
        finetune(*options)
    _, resumed = finetune(*options)
    assert steps[:6] == [0, 1, 2, 3, 2, 3] and resumed["precision"] == precision
    assert resumed["loss"] == unbroken["loss"] < unbroken["loss_before"] == resumed["loss_before"]
    assert [epoch["loss"] for epoch in resumed["history"]] == [epoch["loss"] for epoch in unbroken["history"]]


def test_cut_and_empty_rows_are_counted(finetune, command, llama, chats, tmp_path):
    odd = [
        {"prompt": "w1", "completion": "w2 " * 20},
        {"prompt": "w1 " * 20, "completion": "w2"},
        {"prompt": "w1", "completion": ""},
        {"messages": [{"role": "user", "content": "w1"}]},
    ]
    file = write_rows(tmp_path / "t.jsonl", [*odd, *map(json.loads, chats.read_text().splitlines())])
    _, metrics = finetune(file, "--model", llama, "--max-length", 16, "--epochs", 1)
    assert f"2 of 44 rows are longer than 16 tokens (--max-length), and are cut: {file}, line 1; " in command.notes
    assert f"3 of 44 rows have nothing to learn from, and are left out: {file}, line 2; " in command.notes
    assert (metrics["train_examples"] + metrics["test_examples"], len(metrics["skipped"])) == (41, 3)
    pieces = task_on(llama, [], max_length=8).feed.fetch(chat_of("w1", "w2 w3 w4"))
    assert pieces[0]["labels"].tolist() == [IGNORED] * 6 + [6, 7]


def test_evaluate_gives_the_runs_loss(command, chat_run, chats, tmp_path):
    loss = metrics_of(chat_run)["loss"]
    assert json.loads(command("evaluate", chat_run, "--data", chats))["loss"] == loss
    assert command("evaluate", chat_run, "--data", chats, "--out", tmp_path / "e.json").startswith(f"loss {loss:.4f};")
    command("finetune", "--from", chat_run, "--data", chats, "--epochs", 1, "--out", tmp_path / "on")
    assert metrics_of(tmp_path / "on")["loss_before"] == pytest.approx(loss)


def test_generate_streams_a_reply_and_stops(command, chat_run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffw21 w2\r\n"))
    assert (command("generate", chat_run), command.notes) == ("w13\n", "")
    assert command("generate", chat_run, "w21 w1", "--max-new-tokens", 1) == "w11\n" and "cut after 1" in command.notes
    assert command("generate", chat_run, f"<s> {USER} w21 w1 {END} w0 {ASSISTANT}", "--no-chat") == "w11 w12\n"
    sampled = [command("generate", chat_run, "w21 w1", "--temperature", 9, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    pieces = []
    monkeypatch.setattr(replies._Printing, "on_finalized_text", lambda _, text, **__: pieces.append(text))
    command("generate", chat_run, "w21 w1")
    assert "".join(pieces) == "w11 w12" and len(list(filter(None, pieces))) == 2


def test_predict_replies_to_texts_and_tables(command, chat_run, tmp_path, capsys):
    rows = [{"text": "w21 w2"}, {"id": 3}, {"text": "w1 " * 40}, {"messages": messages_of(chat_of("w22 w1", "w9"))}]
    with pytest.raises(SystemExit, match="^1$"):
        run_pyfact("predict", chat_run, write_rows(tmp_path / "t.jsonl", rows), "--text", "w23 w1", "--format", "csv")
    printed, errors = capsys.readouterr()
    expected = [["prompt", "completion"], ["w23 w1", "w11 w12"], ["w21 w2", "w13"], ["w22 w1", "w11 w12"]]
    assert list(csv.reader(io.StringIO(printed))) == expected
    assert "line 2: the text is missing" in errors and "line 3: the prompt has 45 tokens" in errors


@pytest.mark.parametrize("target", ["merged", "lora"])
def test_an_export_replies_without_pyfact(target, command, chat_run, tmp_path):
    command("export", chat_run, "--to", target, "--out", tmp_path)
    tokenizer, model = hf.AutoTokenizer.from_pretrained(tmp_path), hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(
        messages_of(chat_of("w21 w1")), add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=9 if target == "merged" else 3)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == f"w11 w12 {END}"
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_tokenizer_without_a_template(finetune, command, llama, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "base")
    words.tokenizer().save_pretrained(tmp_path / "base")
    options = "--model", tmp_path / "base", "--method", "lora-all", "--epochs", 12
    for name, rows in {
        "plain": [{"text": f"w{index} w1 w2 w3"} for index in range(20, 30)],
        "pairs": [{"prompt": f"w{index} w1", "completion": "w2 w3"} for index in range(20, 30)],
    }.items():
        finetune(write_rows(tmp_path / "t.jsonl", rows), *options, out=tmp_path / name)
        assert ("has no chat template" in command.notes) == (name == "pairs")
        assert command("generate", tmp_path / name, "w20 w1") == "w2 w3\n"
        command("export", tmp_path / name, "--to", "merged")
        assert bool(hf.AutoTokenizer.from_pretrained(tmp_path / f"{name}-merged").chat_template) == (name == "pairs")


def test_an_adapter_of_the_library_is_served_with_the_tokenizer_beside_it(command, chat_run, llama, tmp_path):
    pyfact.save_adapter(
        pyfact.load_adapter(hf.AutoModelForCausalLM.from_pretrained(llama), chat_run), tmp_path, metadata={}
    )
    assert not adapter_format.read(tmp_path).metadata and command("generate", tmp_path, "w21 w1") == "w11 w12\n"
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", "{{ m.content.replace('w1', 'w2') }}")
    tokenizer.save_pretrained(tmp_path)
    assert command("generate", tmp_path, "w21 w1") == "w13\n"


def test_dora_trains_goes_on_and_exports(finetune, command, llama, chats, tmp_path):
    _, first = finetune(chats, "--model", llama, "--method", "dora", out=tmp_path / "first")
    _, metrics = finetune(chats, "--model", llama, "--from", tmp_path / "first", "--epochs", 5)
    assert metrics["settings"]["method"] == adapter_format.read(tmp_path / "run").config.format == "dora"
    assert metrics["loss"] < metrics["loss_before"] == pytest.approx(first["loss"])
    ids = torch.arange(3, 9)[None]
    expected = pyfact.load_adapter(hf.AutoModelForCausalLM.from_pretrained(llama), tmp_path / "run")(ids).logits
    for target in ("merged", "lora"):
        command("export", tmp_path / "run", "--to", target)
        exported = hf.AutoModelForCausalLM.from_pretrained(tmp_path / f"run-{target}")
        torch.testing.assert_close(exported(ids).logits, expected)
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run-lora")
    torch.testing.assert_close(exported(ids).logits, expected)


@pytest.mark.parametrize("method", ["tt", "lora-all", "matrix_batch"])
def test_every_formats_scale_follows_the_weights_unless_one_is_given(method, llama):
    def scale_with(given):
        task = Language(Settings(str(llama), method=method, scale=given), Splits(LANGUAGE, "", []))
        for name, parameter in task.model.named_parameters():
            if "proj" in name:
                parameter.data = parameter.sign() * 1.8 / task.model.config.hidden_size**0.5
        return pyfact.apply(task.model, task.adapter_config()).pyfact.config.scale

    assert (scale_with(None), scale_with(0.5)) == (5, 0.5)


def test_an_adapter_with_new_tokens_goes_on_and_is_exported_with_them(finetune, command, llama, tmp_path):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(llama), chat_tokenizer()
    tokenizer.add_tokens(["<old>", "<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    pyfact.apply(model, pyfact.FacTConfig("lora", tokens=[len(tokenizer) - 1]))
    pyfact.save_adapter(model, tmp_path / "own")
    tokenizer.save_pretrained(tmp_path / "own")
    rows = write_rows(tmp_path / "t.jsonl", [{"prompt": f"w{n}", "completion": "<new>"} for n in range(20, 30)])
    finetune(rows, "--model", llama, "--from", tmp_path / "own", "--epochs", 12)
    assert command("generate", tmp_path / "run", "w20") == "<new>\n"
    command("export", tmp_path / "run", "--to", "merged")
    sizes = hf.AutoConfig.from_pretrained(tmp_path / "run-merged").vocab_size, len(tokenizer)
    assert sizes == (len(hf.AutoTokenizer.from_pretrained(tmp_path / "run-merged")),) * 2 == (53, 53)


def test_a_feed_pickles_without_its_tokens(llama):
    rows = [chat_of("w1", "w2")]
    feed = task_on(llama, rows).feed
    batch, copy = feed.batch(rows), pickle.loads(pickle.dumps(feed))
    assert not copy._kept
    torch.testing.assert_close(copy.batch(rows), batch)


def test_bad_input_gets_a_message(command, llama, vit, chats, chat_run, run, colours, tmp_path):
    zoo.redraw(hf.BertForMaskedLM(hf.BertConfig(**SIZES))).save_pretrained(tmp_path / "bert")
    hf.AutoModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "bare")
    base = "finetune", "--data", chats, "--out", tmp_path / "out", "--model"
    for arguments, message in [
        ((*base, vit), "does not suit this task"),
        ((*base, tmp_path / "bert"), "is no causal language model"),
        ((*base, tmp_path / "bare"), "has no tokenizer"),
        ((*base, llama, "--max-length", 33), "reads at most 32 tokens"),
        ((*base, llama, "--max-length", 3), "no row to train on has a reply within its first 3 tokens"),
        ((*base, llama, "--augment"), "--augment does not apply"),
        ((*base, vit, "--data", colours, "--max-length", 9), "--max-length does not apply"),
        (("generate", run, "w1"), "only a language model generates"),
        (("generate", chat_run, " "), "the prompt is empty"),
        (("predict", chat_run), "give --text, or a table"),
        (("predict", run, "--text", "w1"), "give a file"),
        (("export", chat_run, "--to", "onnx"), "only a classifier"),
    ]:
        with pytest.raises(SystemExit, match=f"error: .*{message}"):
            command(*arguments)


@pytest.mark.pretrained
def test_the_default_models_template():
    tokenizer = hf.AutoTokenizer.from_pretrained(language.DEFAULT_MODEL)
    chat = chat_of("Hi", "Hello!", "2+2?", "4")
    (tokens,) = Template(tokenizer).encode(chat, 2048).pieces
    assert tokens["input_ids"].tolist() == tokenizer.apply_chat_template(messages_of(chat)).input_ids[:-1]
    assert tokenizer.decode(tokens["labels"][tokens["labels"] != IGNORED]) == "Hello!<|im_end|>4<|im_end|>"
