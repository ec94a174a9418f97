"""The Llama example against transformers."""

import runpy
from pathlib import Path

import pytest
import torch

from tests.devices.support import assert_same

EXAMPLE = Path(__file__).parents[1] / "python" / "examples" / "llama.py"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 16,
}  # fmt: skip


@pytest.mark.parametrize(
    "device",
    [
        "interpreter",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("emulator", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_tiny_model_gives_the_logits_of_transformers(device, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=80, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.2, rope_parameters=LLAMA3,
    )  # fmt: skip
    reference, tokens = transformers.LlamaForCausalLM(config).eval(), [5, 90, 17, 3, 44, 8, 61]
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    expected = reference(torch.tensor([tokens])).logits[0].detach()
    model = runpy.run_path(str(EXAMPLE))["Llama"](str(tmp_path), device, length=16)
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        assert_same(model(tokens[start:end]), expected[end - 1], 1e-4)


@pytest.mark.slow
def test_greedy_tokens_equal_those_of_transformers():
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {SMOL}: {error}")
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[
        0, len(prompt) :
    ]
    model = runpy.run_path(str(EXAMPLE))["Llama"](SMOL, "cpu", length=128)
    assert list(model.generate(prompt, 32)) == expected.tolist()
