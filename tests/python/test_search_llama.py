"""The model proposer's protocol, against llama.cpp's server on loopback with a tiny real model."""

import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import safetensors.torch

from searching import Kiln
from shell import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "made-up-key"


def write_gguf(folder, file):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring columns, and transformers a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    program = shutil.which("llama-server", path=ROOT / ".env-llama/bin")
    if not program:
        pytest.skip("needs llama.cpp, which tools/dev installs with micromamba, mamba or conda")
    try:
        files = ["*config.json", "tokenizer.json", "model.safetensors"]
        source = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    folder = tmp_path_factory.mktemp("llama")
    write_gguf(source, folder / "model.gguf")
    log = folder / "log"
    flags = ["--host", "127.0.0.1", "--port", "0", "--api-key", KEY, "--parallel", "1"]
    command = [program, "--model", folder / "model.gguf", *flags]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while not (found := re.search(r"is listening on (http://\S+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[1] + "/v1"
        finally:
            server.kill()
            (folder / "model.gguf").unlink()


def test_the_model_plans_and_edits_within_the_schemas(endpoint, tmp_path):
    kiln = Kiln(tmp_path)
    options = json.dumps({"max_tokens": 300, "seed": 1})
    flags = ["--endpoint", endpoint, "--model", MODEL, "--model-options", options]
    kiln.search(*flags, "--evaluations", 2, KILN_SEARCH_API_KEY=KEY)
    tree = kiln.tree()
    assert [plan["proposer"] for plan in tree["plans"][:2]] == ["kiln", "model"]
    assert len(tree["attempts"]) == 3
    for attempt in tree["attempts"][1:]:
        # So small a model may ramble until its tokens end.
        assert re.match(r'\{\s*"edits":\s*\[', attempt["proposal"])


def test_the_server_refuses_a_wrong_key(endpoint, tmp_path):
    kiln = Kiln(tmp_path)
    kiln.search("--endpoint", endpoint, "--model", MODEL, status=1, KILN_SEARCH_API_KEY="other")
    assert "status 401" in kiln.err
