"""`rtp-llm-mori generate`, as a user runs it."""

import subprocess
import sys

import pytest
import torch
from transformers import GenerationConfig, LlamaConfig

from rtp_llm_mori.hosts.transformers.generate import Generation
from tests import commands
from tests.serve.engines import LONGROPE
from tests.transformers_host.checkpoints import (
    EOS,
    byte_tokenizer,
    read_tensors,
    small_checkpoint,
    stock_model,
    write_tensors,
)

PROMPTS = ["Why?", "A longer prompt, with a comma", "你好", "x", "The fifth"]


def generate(*arguments):
    done = commands.run("generate", "--device", "cpu", *arguments)
    return done.status, done.out, done.err


def stock_answers(folder, texts):
    stock, tokenizer = stock_model(folder), byte_tokenizer()
    prompts = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    answers = [stock.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :] for ids in prompts]
    return "\n\n".join(tokenizer.decode(answer, skip_special_tokens=True) for answer in answers) + "\n", answers


def test_two_ranks_answer_in_order_and_report_once(tmp_path):
    folder, file = small_checkpoint(tmp_path, "mixtral"), tmp_path / "prompts.txt"
    texts = [f"<user>{prompt}<assistant>" for prompt in PROMPTS]
    early_stop = int(stock_answers(folder, texts)[1][0][2])
    GenerationConfig(eos_token_id=[EOS, early_stop], do_sample=True, temperature=5.0).save_pretrained(folder)
    expected, answers = stock_answers(folder, texts)
    assert len({len(answer) for answer in answers}) > 1
    file.write_text(" \n\n".join(PROMPTS[1:]), encoding="utf-8-sig", newline="\r\n")

    prompts = ["--prompt", PROMPTS[0], "--prompt-file", file]
    status, out, err = generate("--model", folder, *prompts, "--ep_size", 2, "--batch_size", 2, "--max_new_tokens", 6)
    assert (status, out) == (0, expected), err
    assert err.count("TorchDistributedRouter + TorchExperts") == err.count("tokens/s") == 1
    assert f"{sum(map(len, answers))} tokens in" in err
    assert len(err.splitlines()) == 2, "a redirected log has no progress bars, and no reasons unless asked"
    assert "warn" not in err.lower()


def test_a_model_with_no_chat_template_continues_the_prompt(tmp_path):
    folder = small_checkpoint(tmp_path, "mixtral", chat=False)
    arguments = ["--model", folder, "--prompt", "Once", "--max_new_tokens", 6]
    greedy = (0, stock_answers(folder, ["Once"])[0])
    assert generate(*arguments)[:2] == generate(*arguments, "--temperature", 1e-45)[:2] == greedy
    for options in (["--temperature", 100], ["--quantize", "MXFP4", "--dtype", "bfloat16"]):
        status, out, _ = generate(*arguments, *options)
        assert status == 0 and out != greedy[1]


def test_each_prompt_gets_one_answer_whatever_the_generation_config_asks_for(tmp_path):
    folder = small_checkpoint(tmp_path, "mixtral", chat=False)
    expected = stock_answers(folder, PROMPTS[:2])[0]
    asked = {"num_return_sequences": 2, "return_dict_in_generate": True, "stop_strings": ["never"], "top_k": 1}
    GenerationConfig(eos_token_id=EOS, do_sample=True, **asked).save_pretrained(folder)
    arguments = ["--model", folder, "--prompt", PROMPTS[0], "--prompt", PROMPTS[1], "--max_new_tokens", 6]
    assert generate(*arguments, "--temperature", 1)[:2] == (0, expected)


def test_a_tilde_in_the_path_and_a_byte_order_mark_in_the_template_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    template = small_checkpoint(tmp_path / "model", "mixtral") / "chat_template.jinja"
    template.write_text(template.read_text(), encoding="utf-8-sig")
    expected = stock_answers(template.parent, ["<user>Why?<assistant>"])[0]
    assert generate("--model=~/model", "--prompt", "Why?", "--max_new_tokens", 6)[:2] == (0, expected)


def test_verbose_gives_the_reasons_for_the_strategy(tmp_path):
    err = generate("--model", small_checkpoint(tmp_path), "--prompt", "a", "--max_new_tokens", 1, "--verbose")[2]
    assert "TritonExperts" in err


@pytest.mark.parametrize("options", [[], ["--ep_size", 2], ["--temperature", 1e-4]])
def test_a_prompt_that_gives_nan_is_named_and_costs_no_other_its_answer(tmp_path, options):
    folder = small_checkpoint(tmp_path, "mixtral", chat=False)
    first, last = (stock_answers(folder, [text])[0] for text in PROMPTS[:2])
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][EOS] = torch.nan
    write_tensors(folder, tensors)
    prompts = ["--prompt", PROMPTS[0], "--prompt", "<eos>", "--prompt", PROMPTS[1]]
    status, out, err = generate("--model", folder, *prompts, "--max_new_tokens", 6, *options)
    assert (status, out, err.count("error:")) == (1, f"{first}\n\n\n{last}", 1), err
    assert "no answer to prompt 2: the model gave NaN" in err


def test_under_longrope_a_long_prompt_changes_no_short_ones_answer(tmp_path):
    folder, texts = small_checkpoint(tmp_path, "mixtral", chat=False, **LONGROPE), [PROMPTS[1], "long " * 20]
    out = generate("--model", folder, "--prompt", texts[0], "--prompt", texts[1], "--max_new_tokens", 6)[1]
    assert out == stock_answers(folder, texts)[0]


def test_the_tokenizers_end_token_ends_an_answer_and_reasoning_keeps_its_markers(tmp_path):
    model, tokenizer = stock_model(small_checkpoint(tmp_path, "mixtral", chat=False)), byte_tokenizer(chat=False)
    first = int(stock_answers(tmp_path, ["Why?"])[1][0][0])
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(first)
    tokenizer.add_tokens(["[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    generation = Generation(model, ["Why?"], 6, 0)
    assert generation.run(generation.prompts) == [[first]]
    assert generation.decode([*tokenizer.encode("a[/THINK]b"), first]) == "a[/THINK]b"


def test_bad_input_gets_one_message(tmp_path):
    folder = small_checkpoint(tmp_path / "model", max_position_embeddings=64)
    untokenized = small_checkpoint(tmp_path / "untokenized", "qwen3_moe")
    for file in untokenized.glob("tokenizer*"):
        file.unlink()
    refusing = small_checkpoint(tmp_path / "refusing")
    (refusing / "chat_template.jinja").write_text("{{ raise_exception('begin with a system message') }}")
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()  # each refusal must come before they are read
    (tmp_path / "wide.txt").write_text("Why?", encoding="utf-16")
    (tmp_path / "blank.txt").write_text("\n \n")
    for arguments, message in [
        ([], "a prompt is missing"),
        (["--prompt", " "], "a prompt is missing or empty"),
        (["--prompt", b"caf\xe9".decode(errors="surrogateescape")], "prompt 1 is not UTF-8"),
        (["--prompt", "a", "--model", ""], "name is empty"),
        (["--prompt", "a", "--model", refusing], "chat template refused the messages: begin with"),
        (["--prompt_file", tmp_path / "absent.txt"], "absent.txt"),
        (["--prompt_file", tmp_path / "wide.txt"], "save it as UTF-8"),
        (["--prompt_file", tmp_path / "blank.txt"], "blank.txt is empty"),
        (["--prompt", "a", "--max_new_tokens", 0], "--max_new_tokens is 0"),
        (["--prompt", "a", "--temperature", -1], "--temperature is -1"),
        (["--prompt", "a"], "context of 64"),
        (["--prompt", "a " * 10**6], "prompt 1: it has more tokens than the context of 64"),
        (["--prompt", "a", "--model", tmp_path / "absent"], "there is no folder"),
        (["--prompt", "a", "--model", untokenized], "tokenizer"),
        (["--prompt", "a", "--max_new_tokens", 1, "--use_mori_ep"], "MoRI"),
    ]:
        status, out, err = generate("--model", folder, *arguments)
        assert (status, out, err.count("error:")) == (1, "", 1), err
        assert message in err.partition("error:")[2] and "Traceback" not in err


def test_a_dense_model_on_two_spawned_ranks_gets_one_line(tmp_path):
    LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--prompt", "a", "--ep_size", "2", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-m", "rtp_llm_mori", "generate", *flags], capture_output=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1), done.stderr
    assert b"dense" in done.stderr
