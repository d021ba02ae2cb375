"""Teacher forcing: the states, probabilities and attention of given replies, with whatever they share encoded once."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.chat import ANY_CHAT, Chat, thinking_error
from reflectune.inference.engine.attention import (
    Pool,
    Trie,
    Walk,
    prefix_order,
    rotary_limit,
    shared_length,
    supports_flat_pass,
)
from reflectune.inference.engine.decoding import copies_of, exact_shortcuts, plain_inputs, plain_pass, pool_tokens
from reflectune.inference.generation import Message
from reflectune.inference.loading import (
    LanguageModel,
    decoder_states,
    evaluating,
    head_logits,
    input_device,
    is_out_of_memory,
)

log = logging.getLogger(__name__)

_CHUNK = 64  # answers whose states are held at once
_HEAD_ROWS = 256  # positions whose logits over the vocabulary are held at once
_BATCH_TOKENS = 2048  # in a padded batch


class ForcedReplies:
    """Tokenizes replies as the chat template would write them, with thinking off."""

    def __init__(self, chat: Chat) -> None:
        self.chat = Chat(chat.tokenizer) if chat.thinking else chat
        # Llama 2 and Mistral templates put a space between "[/INST]" and the reply, and the model expects to write it.
        between = self.chat.finished_turn().partition("PROBE")[0].removeprefix(self.chat.render(ANY_CHAT))
        self._lead = between if between.isspace() else ""

    def encode(self, messages: Sequence[Message], reply: str) -> tuple[list[int], int]:
        """Return the whole chat's tokens up to the reply's end, and the index of the first that the model writes."""
        text = self.chat.render(messages)
        prompt, tokens = map(self.chat.tokenize, (text, text + self._lead + self.chat.escape_special_tokens(reply)))
        start = first = shared_length([prompt, tokens]) if reply else len(tokens)
        # A reply can change how the prompt's end is cut. Tokens that hold only the prompt's text are not its own.
        decode = self.chat.tokenizer.decode
        recut = decode(prompt[first:])
        while recut and tokens[start + 1 :] and recut.startswith(decode(tokens[first : start + 1])):
            start += 1
        return tokens, start

    def render(self, messages: Sequence[Message], reply: str) -> str:
        return self.chat.render(messages) + self._lead + self.chat.escape_special_tokens(reply)

    def spans(self, reply: str) -> list[tuple[int, int]]:
        """Return the characters of the escaped reply that each of its tokens covers."""
        prompt = self.chat.render(ANY_CHAT) + self._lead
        return self.offsets(self.render(ANY_CHAT, reply), len(prompt))[self.encode(ANY_CHAT, reply)[1] :]

    def offsets(self, text: str, origin: int) -> list[tuple[int, int]]:
        """Return the characters that each token of rendered text covers, counted from `origin`."""
        encoded = self.chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [(start - origin, end - origin) for start, end in encoded["offset_mapping"]]

    def options(self, replies: Sequence[str]) -> list[int]:
        """Return the token by which each of several replies first differs from the others."""
        encoded = [self.encode(ANY_CHAT, reply)[0] for reply in replies]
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


def fitting_chunks(window: int | None, sequences: Sequence[Sequence[int]], size: int = _CHUNK) -> list[list[int]]:
    """Return the indices of the sequences that fit the window, `size` at a time, and log how many do not."""
    rows = [row for row, sequence in enumerate(sequences) if window is None or len(sequence) <= window]
    if skipped := len(sequences) - len(rows):
        log.warning("%d prompts exceed the model's window of %d tokens, and get no confidence.", skipped, window)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def padded_batches(lengths: Mapping[int, int], opening: int = 0, padding: float = 1 / 6) -> Iterator[list[int]]:
    """Group rows by their lengths, longest first, so that at most this share after their opening is padding."""
    rows = sorted(lengths, key=lambda row: -lengths[row])
    while rows:
        width = lengths[rows[0]]
        shortest = width - padding * (width - opening)
        batch = [row for row in rows[: max(1, _BATCH_TOKENS // width)] if lengths[row] >= shortest]
        yield batch
        del rows[: len(batch)]


class PrefixCache:
    """Keeps keys and values from one `read_rows` to the next, while there is room. The model must stay as it is."""

    def __init__(self, model: Any) -> None:
        self.pool = Pool()
        self._room = pool_tokens(model) // 2 if supports_flat_pass(model, 1) else 0  # a pool grows by half
        self._names: dict[tuple[int, int], int] = {}  # of each prefix, by its parent's name and its last token
        self._slots: dict[int, int] = {}

    def find(self, trie: Trie) -> tuple[np.ndarray, list[int]]:
        """Return the name of each node, and its slot or -1."""
        names, path = [], [-1] * (trie.depths.max() + 2)
        for token, depth in zip(trie.tokens.tolist(), trie.depths.tolist(), strict=True):
            path[depth + 1] = self._names.setdefault((path[depth], token), len(self._names))
            names.append(path[depth + 1])
        return np.array(names), [self._slots.get(name, -1) for name in names]

    def keep(self, names: np.ndarray, slots: np.ndarray) -> None:
        """Take over the slots of nodes that a walk has done with, and release those that are doubles or do not fit."""
        for name, slot in zip(names.tolist(), slots.tolist(), strict=True):
            if len(self._slots) < self._room:
                self._slots.setdefault(name, slot)
            if self._slots.get(name) != slot:
                self.pool.release([slot])


def read_rows(
    lm: LanguageModel,
    sequences: Sequence[Any],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int] = (),
    cache: PrefixCache | None = None,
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
        for flat, read in ((True, partial(_read_tree, cache=cache)), (False, _read_plainly)):
            chosen = [i for i, array in enumerate(arrays) if len(places[i]) and served[len(array)] == flat]
            if chosen:
                found = read(model, [arrays[i] for i in chosen], [places[i] for i in chosen], layers)
                for index, rows in zip(chosen, found, strict=True):
                    states[index] = rows
    return states


def _read_tree(
    model: Any, sequences: list[np.ndarray], positions: list[np.ndarray], layers: Any, cache: PrefixCache | None
) -> list[Tensor]:
    trie = Trie([tokens[: wanted.max() + 1] for tokens, wanted in zip(sequences, positions, strict=True)], positions)
    read, places = np.unique(np.concatenate(trie.nodes), return_inverse=True)
    walk, found = Walk(model, trie, cache.pool if cache else None), []
    if cache:
        names, walk.slots[:] = cache.find(trie)
        walk.slots[read] = -1  # states are not kept
    new = np.flatnonzero(walk.slots < 0)
    while (start := walk.done) < len(trie.tokens):
        some = new[new.searchsorted(start) :][: walk.stretch]
        stop = int(some[-1]) + 1
        held = np.concatenate([walk.open, np.arange(start, stop)])
        try:
            found.append(walk.advance(stop, read[read.searchsorted(start) : read.searchsorted(stop)], layers))
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(some) == 1:
                raise
            walk.stretch = len(some) // 2
            log.info("Out of memory: going on with %d tokens a pass.", walk.stretch)
            continue
        closed = held[trie.ends[held] <= stop]
        if cache:
            cache.keep(names[closed], walk.slots[closed])
        else:
            walk.pool.release(walk.slots[closed].tolist())
    states = torch.cat(found)
    found.clear()
    return list(states[torch.as_tensor(places, device=states.device)].split([len(nodes) for nodes in trie.nodes]))


def _read_plainly(model: Any, sequences: list[np.ndarray], positions: list[np.ndarray], layers: Any) -> list[Tensor]:
    """Read batches after their cached openings. They are padded on the right, which no earlier token sees."""
    causal, resumes = exact_shortcuts(model)
    # Past the rotary limit a token's state depends on how long its row is.
    causal &= max(map(len, sequences)) <= rotary_limit(model)
    runs = [(run, opening) for run, opening in _runs(sequences, positions) if causal and resumes and len(run) > 1]
    runs.append((sorted({*range(len(sequences))}.difference(*(run for run, _ in runs))), 0))
    states: dict[int, Tensor] = {}
    for run, start in runs:
        opening = plain_pass(model, sequences[run[0]][None, :start])[1] if start else None
        for batch in padded_batches({row: len(sequences[row]) for row in run}, start, 1 / 6 if causal else 0):
            width, counts = len(sequences[batch[0]]), [len(positions[row]) for row in batch]
            tokens = np.stack([np.pad(sequences[row], (0, width - len(sequences[row])))[start:] for row in batch])
            columns = torch.as_tensor(np.concatenate([positions[row] - start for row in batch]))
            places = (torch.arange(len(batch)).repeat_interleave(torch.tensor(counts)), columns)
            inputs = plain_inputs(model, tokens, copies_of(opening, len(batch)))
            found = decoder_states(model, places, layers, use_cache=start > 0, **inputs)
            states.update(zip(batch, found.split(counts), strict=True))
    return [states[index] for index in range(len(sequences))]


def _runs(sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Iterator[tuple[list[int], int]]:
    """Group sequences, and give each group the length of an opening that all share and none reads."""
    run: list[int] = []
    opening = 0
    for index in prefix_order(sequences):
        unread = int(positions[index].min())
        shared = min(opening, unread, shared_length([sequences[run[0]], sequences[index]])) if run else 0
        # A newcomer joins if it saves more tokens than the shorter opening costs the others.
        if run and shared <= (opening - shared) * (len(run) - 1):
            yield run, opening
            run = []
        opening = shared if run else unread
        run.append(index)
    yield run, opening


def answer_logprobs(
    lm: LanguageModel, prompts: Sequence[Sequence[Message]], answers: Sequence[str]
) -> list[list[float] | None]:
    """Return the log-probability of each token of each answer, with thinking off and without the stop token.

    An empty answer has no tokens. None: the prompt and the answer exceed the model's window.
    """
    replies = ForcedReplies(lm.chat)
    encoded = [replies.encode(prompt, answer.strip()) for prompt, answer in zip(prompts, answers, strict=True)]
    found: list[list[float] | None] = [None if tokens[start:] else [] for tokens, start in encoded]
    for chunk in fitting_chunks(lm.window, [tokens for tokens, _ in encoded]):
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
    lm: LanguageModel, prompts: Sequence[Sequence[Message]], options: Sequence[str]
) -> list[list[float] | None]:
    """Return for each prompt the log-probability of the token that tells each option apart. None: too long."""
    replies = ForcedReplies(lm.chat)
    tokens = replies.options(options)
    found: list[list[float] | None] = [None] * len(prompts)
    prefixes = [replies.before_options(prompt, options) for prompt in prompts]
    for rows in fitting_chunks(lm.window, prefixes, _HEAD_ROWS):
        states = torch.cat(read_rows(lm, [prefixes[row] for row in rows], [[-1]] * len(rows)))[:, 0]
        for row, logprobs in zip(rows, head_logits(lm, states).log_softmax(-1)[:, tokens].tolist(), strict=True):
            found[row] = logprobs
    return found


@dataclass(frozen=True)
class LastToken:
    attention: Tensor  # [heads of all attention layers, sequence length], float32 on the CPU
    state: Tensor  # [hidden], after the final norm


def last_tokens(lm: LanguageModel, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, LastToken]]:
    """Yield each sequence's index and its last position, in any order. Each sequence has two tokens or more."""
    model, lengths = lm.model, dict(enumerate(map(len, sequences)))
    window, longest = getattr(model.config.get_text_config(), "sliding_window", None), max(lengths.values(), default=0)
    # Padding would count towards a sliding window, and enter a recurrent state.
    padded = longest and not (window and window <= longest) and supports_flat_pass(model, longest)
    shared = shared_length([sequence[:-2] for sequence in sequences]) if padded else 0
    with evaluating(model):
        opening = plain_pass(model, [sequences[0][:shared]])[1] if shared else None
    for batch in padded_batches(lengths, shared) if padded else ([row] for row in lengths):
        with evaluating(model):
            read = _read_last(model, opening, shared, [sequences[row] for row in batch])
        yield from zip(batch, read, strict=True)


def _read_last(model: Any, opening: Any, shared: int, sequences: Sequence[Sequence[int]]) -> list[LastToken]:
    """Run all but the last tokens, padded on the right, after the cached opening. Then run the last tokens alone."""
    width, cache = max(map(len, sequences)), copies_of(opening, len(sequences))
    bodies = [[*sequence[shared:-1], *[0] * (width - len(sequence))] for sequence in sequences]
    inputs = plain_inputs(model, [sequence[-1:] for sequence in sequences], plain_pass(model, bodies, cache)[1])
    positions = torch.tensor([[len(sequence) - 1] for sequence in sequences], device=input_device(model))
    real = torch.arange(width, device=input_device(model)) < positions  # [sequences, width]
    real[:, -1] = True
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")  # the only kind that returns its weights
    try:
        inputs |= {"attention_mask": real.long(), "position_ids": positions}
        output = model.get_decoder()(**inputs, use_cache=True, output_attentions=True)
    finally:
        model.set_attn_implementation(usual)
    # Each layer gives [sequences, heads, 1, keys]; a sliding layer has only the latest keys.
    layers = [layer[:, :, 0].float().cpu() for layer in getattr(output, "attentions", None) or () if layer is not None]
    padded = [torch.nn.functional.pad(layer, (width - layer.shape[-1], 0)) for layer in layers]
    attention = torch.cat([torch.zeros(len(sequences), 0, width), *padded], dim=1)
    states = output.last_hidden_state[:, -1]
    return [LastToken(heads[:, seen], state) for heads, seen, state in zip(attention, real.cpu(), states, strict=True)]
