"""Teacher forcing: the states, probabilities and attention of given replies, with whatever they share encoded once."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.chat import Chat, thinking_error
from reflectune.inference.engine.attention import Pool, Trie, Walk, input_device, supports_flat_pass
from reflectune.inference.engine.decoding import read_plainly
from reflectune.inference.generation import Message
from reflectune.inference.loading import LanguageModel, evaluating, head_logits, is_out_of_memory

log = logging.getLogger(__name__)

_ANY_CHAT = ({"role": "user", "content": "?"},)


class ForcedReplies:
    """Tokenizes replies as the chat template would write them, with thinking off."""

    def __init__(self, chat: Chat) -> None:
        self.chat = Chat(chat.tokenizer) if chat.thinking else chat
        # Llama 2 and Mistral templates put a space between "[/INST]" and the reply, and the model expects to write it.
        closed = [*_ANY_CHAT, {"role": "assistant", "content": "PROBE"}]
        whole = chat.tokenizer.apply_chat_template(closed, tokenize=False, **self.chat.template_options)
        between = whole.partition("PROBE")[0].removeprefix(self.chat.render(_ANY_CHAT))
        self._lead = between if between.isspace() else ""

    def encode(self, messages: Sequence[Message], reply: str) -> tuple[list[int], int]:
        """Return the tokens of the prompt and the reply, with no stop token, and the index of the reply's first."""
        tokens = self.chat.tokenize(self.render(messages, reply))
        return tokens, shared_length([tokens, self.chat.tokenize(self.render(messages, ""))])

    def render(self, messages: Sequence[Message], reply: str) -> str:
        """Return the text of the same."""
        return self.chat.render(messages) + self._lead + self.chat.escape_special_tokens(reply)

    def spans(self, reply: str) -> list[tuple[int, int]]:
        """Return the characters of the defused reply that each of its tokens covers."""
        prompt = self.chat.render(_ANY_CHAT) + self._lead
        return self.offsets(prompt + self.chat.escape_special_tokens(reply), len(prompt))[
            self.encode(_ANY_CHAT, reply)[1] :
        ]

    def offsets(self, text: str, origin: int) -> list[tuple[int, int]]:
        """Return the characters that each token of rendered text covers, counted from `origin`."""
        encoded = self.chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [(start - origin, end - origin) for start, end in encoded["offset_mapping"]]

    def options(self, replies: Sequence[str]) -> list[int]:
        """Return the token by which each of several replies first differs from the others."""
        encoded = [self.encode(_ANY_CHAT, reply)[0] for reply in replies]
        fork = shared_length(encoded)
        tokens = [sequence[fork] for sequence in encoded if len(sequence) > fork]
        if len(set(tokens)) < len(replies):
            name, wanted = self.chat.tokenizer.name_or_path, ", ".join(replies)
            raise UserError(f"The tokenizer of {name} has no token for each of {wanted}; use another model.")
        return tokens

    def before_options(self, messages: Sequence[Message], replies: Sequence[str]) -> list[int]:
        """Return the tokens whose last predicts one of `options(replies)`. Where " 7" is two tokens, that is " "."""
        encoded = [self.encode(messages, reply)[0] for reply in replies[:2]]
        return encoded[0][: shared_length(encoded)]


def shared_length(sequences: Sequence[Sequence[object]]) -> int:
    """Return the length of the opening that all sequences share."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


def fitting_chunks(window: int | None, sequences: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """Return the indices of the sequences that fit the window, `size` at a time, and log how many do not."""
    rows = [row for row, sequence in enumerate(sequences) if window is None or len(sequence) <= window]
    if skipped := len(sequences) - len(rows):
        log.warning("%d prompts exceed the model's window of %d tokens, and get no confidence.", skipped, window)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def read_rows(
    lm: LanguageModel,
    sequences: Sequence[Sequence[int] | np.ndarray],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int] = (),
) -> list[Tensor]:
    """Return, for each sequence, its states [positions, layers, hidden], each under the final norm exactly once.

    `layers` are blocks counted from 1; by default the last. A negative position counts from the sequence's end.
    """
    if lm.thinks_unasked:
        raise thinking_error(lm.chat)
    model, config = lm.model, lm.model.config.get_text_config()
    if not all(1 <= layer <= config.num_hidden_layers for layer in layers):
        raise UserError(f"Cannot read layers {list(layers)}; choose among blocks 1 to {config.num_hidden_layers}.")
    arrays = [np.asarray(sequence, dtype=np.int32) for sequence in sequences]
    places = [np.arange(len(array))[list(wanted)] for array, wanted in zip(arrays, positions, strict=True)]
    shape = (0, max(1, len(layers)), config.hidden_size)
    states = [torch.empty(shape, dtype=model.dtype, device=input_device(model))] * len(arrays)
    served = {length: supports_flat_pass(model, length) for length in {len(array) for array in arrays}}
    with evaluating(model):
        for flat, read in ((True, _read_tree), (False, read_plainly)):
            chosen = [i for i, array in enumerate(arrays) if len(places[i]) and served[len(array)] == flat]
            if chosen:
                found = read(model, [arrays[i] for i in chosen], [places[i] for i in chosen], layers)
                for index, rows in zip(chosen, found, strict=True):
                    states[index] = rows
    return states


def _read_tree(
    model: Any, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], layers: Sequence[int]
) -> list[Tensor]:
    trie = Trie([tokens[: wanted.max() + 1] for tokens, wanted in zip(sequences, positions, strict=True)], positions)
    read, places = np.unique(np.concatenate(trie.nodes), return_inverse=True)
    pool = Pool()
    walk, found = Walk(model, trie, pool), []
    while (start := walk.done) < len(trie):
        stop = min(start + walk.stretch, len(trie))
        held = np.concatenate([walk.open, np.arange(start, stop)])
        try:
            found.append(walk.advance(stop, read[read.searchsorted(start) : read.searchsorted(stop)], layers))
        except RuntimeError as error:
            if not is_out_of_memory(error) or stop - start == 1:
                raise
            walk.stretch = (stop - start) // 2
            log.info("Out of memory: going on with %d tokens a pass.", walk.stretch)
        else:
            pool.release(walk.slots[held[trie.ends[held] <= stop]])
    states = torch.cat(found)
    found.clear()
    return list(states[torch.as_tensor(places, device=states.device)].split([len(nodes) for nodes in trie.nodes]))


_CHUNK = 64  # answers whose states are held at once
_HEAD_ROWS = 256  # positions whose logits over the vocabulary are held at once


def answer_logprobs(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], answers: Sequence[str]
) -> list[list[float] | None]:
    """Return the log-probability of each token of each answer, with thinking off and without the stop token.

    An empty answer has no tokens. None: the prompt and the answer exceed the model's window.
    """
    replies = ForcedReplies(lm.chat)
    encoded = [replies.encode(prompt, answer.strip()) for prompt, answer in zip(prompts, answers, strict=True)]
    found: list[list[float] | None] = [None if tokens[start:] else [] for tokens, start in encoded]
    for chunk in fitting_chunks(lm.window, [tokens for tokens, _ in encoded], _CHUNK):
        spoken = {row: encoded[row] for row in chunk if found[row] is None}
        if not spoken:
            continue
        sequences = [tokens[:-1] for tokens, _ in spoken.values()]
        positions = [list(range(start - 1, len(tokens) - 1)) for tokens, start in spoken.values()]
        states = torch.cat(read_rows(lm, sequences, positions))[:, 0]  # [answer tokens, hidden]
        targets = torch.tensor([token for tokens, start in spoken.values() for token in tokens[start:]])
        parts = []
        for part, wanted in zip(states.split(_HEAD_ROWS), targets.split(_HEAD_ROWS), strict=True):
            logprobs = head_logits(lm, part).log_softmax(-1)
            parts.append(logprobs.gather(1, wanted[:, None].to(logprobs.device))[:, 0])
        for row, values in zip(spoken, torch.cat(parts).split([len(read) for read in positions]), strict=True):
            found[row] = values.tolist()
    return found


def option_logprobs(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], options: Sequence[str]
) -> list[list[float] | None]:
    """Return for each prompt the log-probability of the token that tells each option apart. None: too long."""
    replies = ForcedReplies(lm.chat)
    tokens = replies.options(options)
    found: list[list[float] | None] = [None] * len(prompts)
    for row, logprobs in _following(lm, [replies.before_options(prompt, options) for prompt in prompts]):
        found[row] = logprobs[tokens].tolist()
    return found


def next_tokens(lm: "LanguageModel", prefixes: Sequence[Sequence[int]], min_prob: float) -> list[dict[int, float]]:
    """Return the tokens that follow each prefix with at least `min_prob`. A prefix that is too long has none."""
    found: list[dict[int, float]] = [{} for _ in prefixes]
    for row, logprobs in _following(lm, prefixes):
        probabilities = logprobs.exp()
        likely = (probabilities >= min_prob).nonzero()[:, 0]
        found[row] = dict(zip(likely.tolist(), probabilities[likely].tolist(), strict=True))
    return found


def _following(lm: "LanguageModel", prefixes: Sequence[Sequence[int]]) -> Iterator[tuple[int, "Tensor"]]:
    """Yield the index of each prefix that fits, and the next token's log-probabilities: [vocabulary]."""
    for rows in fitting_chunks(lm.window, prefixes, _HEAD_ROWS):
        states = torch.cat(read_rows(lm, [prefixes[row] for row in rows], [[-1]] * len(rows)))[:, 0]
        yield from zip(rows, head_logits(lm, states).log_softmax(-1), strict=True)


_BATCH_TOKENS = 2048  # tokens in the cache at once


@dataclass(frozen=True)
class LastToken:
    """What a model computes at a sequence's last position."""

    attention: torch.Tensor  # [heads of all attention layers, sequence length], float32 on the CPU
    state: torch.Tensor  # [hidden], after the final norm


def last_tokens(lm: LanguageModel, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, LastToken]]:
    """Yield each sequence's index and its last position, in any order. Each sequence has two tokens or more."""
    longest = max(map(len, sequences), default=0)
    window = getattr(lm.model.config.get_text_config(), "sliding_window", None)
    if (window and window <= longest) or not supports_flat_pass(lm.model, longest):
        # Padding would count towards a sliding window, and enter a recurrent state.
        for row, sequence in enumerate(sequences):
            yield row, _read_batch(lm.model, None, 0, [sequence])[0]
        return
    shared = shared_length([sequence[:-2] for sequence in sequences])
    opening = _run(lm.model, [sequences[0][:shared]], None).cache if shared else None
    rows = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    while rows:
        width = len(sequences[rows[0]])
        # A batch takes rows that are at most a sixth padding.
        shortest = width - (width - shared) // 6
        batch = [row for row in rows[: max(1, _BATCH_TOKENS // width)] if len(sequences[row]) >= shortest]
        rows = rows[len(batch) :]
        yield from zip(batch, _read_batch(lm.model, opening, shared, [sequences[row] for row in batch]), strict=True)


def _run(model: Any, tokens: Sequence[Sequence[int]], cache: Any, **options: Any) -> Any:
    input_ids = torch.tensor(tokens, device=input_device(model))
    with evaluating(model):
        return model.get_decoder()(input_ids=input_ids, cache=cache, use_cache=True, **options)


def _read_batch(model: Any, opening: Any, shared: int, sequences: Sequence[Sequence[int]]) -> list[LastToken]:
    """Run all but the last tokens, padded on the right, after the cached opening. Then run the last tokens alone."""
    width = max(map(len, sequences))
    cache = copy.deepcopy(opening)
    if cache is not None:
        cache.batch_repeat_interleave(len(sequences))
    bodies = [[*sequence[shared:-1], *[0] * (width - len(sequence))] for sequence in sequences]
    cache = _run(model, bodies, cache).cache
    positions = torch.tensor([[len(sequence) - 1] for sequence in sequences], device=input_device(model))
    real = torch.arange(width, device=input_device(model)) < positions  # [sequences, width]
    real[:, -1] = True
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")  # the only kind that returns its weights
    try:
        last = [sequence[-1:] for sequence in sequences]
        output = _run(model, last, cache, attention_mask=real.long(), position_ids=positions, output_attentions=True)
    finally:
        model.set_attn_implementation(usual)
    # Each layer gives [sequences, heads, 1, keys]; a sliding layer has only the latest keys.
    layers = [layer[:, :, 0].float().cpu() for layer in getattr(output, "attentions", None) or () if layer is not None]
    padded = [torch.nn.functional.pad(layer, (width - layer.shape[-1], 0)) for layer in layers]
    attention = torch.cat([torch.zeros(len(sequences), 0, width), *padded], dim=1)
    states = output.last_hidden_state[:, -1]
    return [LastToken(heads[:, seen], state) for heads, seen, state in zip(attention, real.cpu(), states, strict=True)]
