"""Load a Hugging Face causal model, and refuse one whose losses would mean nothing."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from domainloss._checks import listed
from domainloss._errors import InputError, input_errors

_DEFAULT_SEQ_LEN = 4096
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class Model:
    name: str
    network: Any
    tokenizer: Any
    seq_len: int

    def tokens(self, content: str | Tensor) -> Tensor:
        """A text's tokens after BOS, or EOS if there is none. A row of tokens stays as it is."""
        if isinstance(content, str):
            bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
            ids = self.tokenizer(content, add_special_tokens=False, verbose=False)["input_ids"]
            content = torch.tensor([eos if bos is None else bos, *ids])
        vocabulary = self.network.get_input_embeddings().weight.shape[0]
        if len(content) and (largest := int(content.max())) >= vocabulary:
            cause = f"has {vocabulary:,} tokens, but the data has the id {largest:,}: it is from another tokenizer"
            raise InputError(self.name, cause)
        return content

    def logits(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.network.device)
        # Padding is on the right, where a causal model cannot see it.
        logits: Tensor = self.network(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
        return logits


def load_model(name: str, device: torch.device, dtype: str, seq_len: int | None, tokenized: bool, trust: bool) -> Model:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(name, "is not a folder; give the one that holds config.json and the weights")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    precision = getattr(torch, dtype) if dtype != "auto" else torch.float32 if device.type == "cpu" else "auto"
    older = tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 56)
    options: dict[str, Any] = {"torch_dtype" if older else "dtype": precision, "output_loading_info": True}
    # Each file format has an exception class of its own for a file that is cut short.
    with input_errors(name, Exception):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
        _seq_len(name, config, seq_len)  # refused before the weights are read
        tokenizer = None if tokenized else _tokenizer(name, trust)
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=trust, **options)
        network, loading = loaded
        network.to(device).eval()
    if missing := sorted(set(loading["missing_keys"]) & dict(network.named_parameters()).keys()):
        raise InputError(name, f"lacks the weights {listed(missing, 4)}, which would be random")
    model = Model(name, network, tokenizer, _seq_len(name, config, seq_len, _unused_positions(network)))
    if _attends_to_later_tokens(model):
        raise InputError(name, "is not a causal model: a position's logits depend on later tokens")
    return model


def _seq_len(name: str, config: Any, wanted: int | None, unused: int = 0) -> int:
    config = getattr(config, "text_config", None) or config
    sizes = (getattr(config, field, None) or 0 for field in _CONTEXT_FIELDS)
    context = next((size - unused for size in sizes if size > 0), None)
    if wanted and context and wanted > context:
        raise InputError(name, f"has a context of {context:,} tokens, so --seq-len cannot be {wanted:,}")
    return wanted or min(context or _DEFAULT_SEQ_LEN, _DEFAULT_SEQ_LEN)


def _unused_positions(network: Any) -> int:
    """Models such as RoBERTa start their position ids after the padding id."""
    tables = (module for name, module in network.named_modules() if name.endswith("position_embeddings"))
    return max((pad + 1 for table in tables if (pad := getattr(table, "padding_idx", None)) is not None), default=0)


def _tokenizer(name: str, trust: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    except Exception as error:
        raise ValueError(f"its tokenizer does not load; save that beside the weights ({error})") from error
    # Without its files, transformers 5 builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(name, "has no tokenizer; save that beside the weights")
    if tokenizer.bos_token_id is None and tokenizer.eos_token_id is None:
        raise InputError(name, "has neither a BOS nor an EOS token to start a document with")
    return tokenizer


@torch.inference_mode()
def _attends_to_later_tokens(model: Model) -> bool:
    """BERT loads as a causal model too, and would read off the token that it is to predict."""
    if model.seq_len < 2:
        return False
    first, second = model.logits(torch.tensor([[1, 1], [1, 2]])).float()
    early, late = (first - second).abs().amax(dim=-1).tolist()
    rounding = 4 * torch.finfo(model.network.dtype).eps * float(first.abs().max())
    return bool(early > max(rounding, 1e-3 * late))
