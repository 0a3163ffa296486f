"""Each script in examples/ runs as a user starts it, on a tiny model, and prints that it has learnt."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

from tests import zoo

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SPECIAL_TOKENS = ["[PAD]", "[DEC]", "[SEP]", "[CLS]", "[UNK]", "[MASK]"]
SIZE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SPREAD = {"initializer_range": 0.2}  # at the usual 0.02, a frozen head this narrow cannot be sure of anything


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script on a model and its preprocessor. Gives the `what: result` lines that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, model, preprocessor, *options):
        model.save_pretrained("tiny")
        preprocessor.save_pretrained("tiny")
        monkeypatch.setattr(sys, "argv", [script, "tiny", *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return dict(re.findall(r"^(\w.*?): (.*)$", capsys.readouterr().out, re.MULTILINE))

    return run


def tokenizer_for(script, **options):
    """It knows each word of the script."""
    words = sorted(set(re.findall(r"[A-Za-z]+", (EXAMPLES / script).read_text("utf-8"))))
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *words])}
    return hf.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options)


def language_model_for(script):
    words = tokenizer_for(script).backend_tokenizer
    words.post_processor = None
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[SEP]")
    config = hf.LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=2, **SIZE, **SPREAD)
    return hf.LlamaForCausalLM(config), tokenizer


def percent(text):
    return float(text.removesuffix("%"))


def test_the_training_loop_learns_digits(run):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=16, **SIZE, **SPREAD))
    printed = run("training_loop.py", model, hf.ViTImageProcessor(), "--image-size", "16")
    assert percent(printed["accuracy before training"]) < 25
    assert percent(printed["accuracy after epoch 3"]) > 50
    assert printed["accuracy after loading and merging"] == printed["accuracy after epoch 3"]


def test_the_trainer_learns_reviews(run):
    tokenizer = tokenizer_for("adapter_trainer.py")
    model = hf.BertModel(hf.BertConfig(vocab_size=len(tokenizer), hidden_dropout_prob=0, **SIZE, **SPREAD))
    printed = run("adapter_trainer.py", model, tokenizer)
    assert percent(printed["accuracy before training"]) < 70
    assert percent(printed["accuracy after training"]) > 85
    assert printed["the coffee was wonderful"] == "good"
    assert printed["the tour let me down"] == "bad"


def test_blip_learns_the_lights(run):
    config = zoo.blip_config()
    config.text_config.update({"num_hidden_layers": 1, **SPREAD})
    config.update(SPREAD)
    words = [*SPECIAL_TOKENS, "what", "should", "the", "driver", "do", "?", "stop", "wait", "go"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    printed = run("blip_clips.py", hf.BlipForQuestionAnswering(config), tokenizer, "--steps", "60")
    assert printed["before training"] != printed["right answers"]
    assert printed["after training"] == printed["right answers"] == "stop, wait, go, stop, wait, go"


def test_each_row_of_the_pool_has_its_own_adapter(run):
    printed = run("adapter_pool.py", *language_model_for("adapter_pool.py"), "--steps", "40")
    assert printed["bakery"] == "Our shop is open from dawn until noon"
    assert printed["bar"] == "Our shop is open on Friday nights only"
    assert printed["no adapter"] not in (printed["bakery"], printed["bar"])


def test_a_lora_moves_from_peft_and_back(run):
    pytest.importorskip("peft")
    printed = run("from_peft.py", *language_model_for("from_peft.py"))
    loss = {stage.removeprefix("loss "): float(value) for stage, value in printed.items()}
    assert loss["after training with PEFT"] < loss["before training"] - 0.05
    assert loss["after loading into pyfact"] == pytest.approx(loss["after training with PEFT"], abs=2e-4)
    assert loss["after training on with pyfact"] < loss["after loading into pyfact"] - 0.05
    assert loss["back in PEFT"] == pytest.approx(loss["after training on with pyfact"], abs=2e-4)


def chat_model_for(script):
    model, tokenizer = language_model_for(script)
    tokenizer.chat_template = (
        "{% for message in messages %}{{ '[CLS]' if message.role == 'user' else '[DEC]' }} {{ message.content }} "
        "[SEP] {% endfor %}{{ '[DEC] ' if add_generation_prompt }}"
    )
    return model, tokenizer


def test_sft_teaches_the_reply(run):
    pytest.importorskip("trl")
    printed = run("trl_sft.py", *chat_model_for("trl_sft.py"), "--steps", "100")
    assert float(printed["loss after training"]) < float(printed["loss before training"]) / 3
    assert printed["reply after training"] == "Please ask the harbour office"


def test_dpo_starts_level_and_prefers_the_chosen_reply(run):
    pytest.importorskip("trl")
    printed = run("trl_dpo.py", *chat_model_for("trl_dpo.py"))
    assert float(printed["loss before training"]) == pytest.approx(0.693, abs=1e-3)
    assert float(printed["loss after training"]) < 0.6 and percent(printed["chosen replies preferred"]) == 100


def test_the_readme_links_every_example():
    linked = re.findall(r"\]\(examples/(\w+\.py)\)", (ROOT / "README.md").read_text("utf-8"))
    assert set(linked) == {script.name for script in EXAMPLES.glob("*.py")}
