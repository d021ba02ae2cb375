"""Scored tokens are those of the whole chat, where a text tokenized alone would gain a word mark."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from reflectune.inference.chat import Chat
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout
from reflectune.inference.engine.teacher_forcing import ForcedReplies, answer_logprobs
from reflectune.inference.generation import chat_messages
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import Cloze, ClozeEncoder, Context
from tests.families import family, plain_logits

ASK = chat_messages("", [], "Who?")
# What ends a prompt, what stands between it and a reply, and the reply's tokens.
CASES = [
    ("\n", "", "Al", ["A", "l"]),
    ("[/INST]", " ", "Al", ["▁A", "l"]),
    ("[/INST]", " ", "7", ["▁", "7"]),
    ("Bot: ", "", "Al", ["▁A", "l"]),
    ("Bot:", "", "Al", [":A", "l"]),
    ("Bot;:", "", "Al", [":A", "l"]),  # alone, this prompt ends in one token, ";:"
]


def sentencepiece_chat(end, lead):
    pieces = ["▁", "\n", *map(chr, range(33, 127)), "▁A", ":A", ";:"]
    merges = [("▁", "A"), (":", "A"), (";", ":")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(["</s>", "[/INST]"])
    template = f"{{% for m in messages %}}{{{{ m.content + {end!r} if m.role == 'user' else "
    template += f"{lead!r} + m.content + '</s>' }}}}{{% endfor %}}"
    return Chat(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token="</s>"))


def whole_chat(chat, messages, reply):
    turns = [*messages, {"role": "assistant", "content": reply}]
    return chat.tokenizer.apply_chat_template(turns, return_dict=False)[:-1]


@pytest.mark.parametrize(("end", "lead", "reply", "pieces"), CASES)
def test_an_answers_likelihood_covers_the_tokens_that_the_model_writes(end, lead, reply, pieces):
    lm = LanguageModel(family("llama").model, sentencepiece_chat(end, lead))
    tokens = whole_chat(lm.chat, ASK, reply)
    assert lm.chat.tokenizer.convert_ids_to_tokens(tokens[-2:]) == pieces
    expected = plain_logits(lm, tokens)[-3:-1].log_softmax(-1)[[0, 1], tokens[-2:]]
    assert answer_logprobs(lm, [ASK, ASK], [reply, ""]) == [pytest.approx(expected.tolist(), abs=1e-4), []]
    assert len(ForcedReplies(lm.chat).spans(reply)) == 2


@pytest.mark.parametrize(("end", "lead", "reply", "pieces"), CASES)
def test_the_judge_reads_the_hidden_word_as_the_whole_chat_holds_it(end, lead, reply, pieces):
    chat = sentencepiece_chat(end, lead)
    (forced,) = ClozeEncoder(chat, [Cloze("_ won", reply)]).encode(Context("", "Who?", "Bo", "{masked}"))
    tokens = whole_chat(chat, chat_messages("", [("Who?", "Bo")], "_ won"), reply)
    assert (forced.tokens.tolist(), forced.reads) == (tokens[:-1], len(pieces))


def test_a_word_mark_alone_is_no_answers_opening():
    assert Layout(StopRules(sentencepiece_chat("[/INST]", " "), None)).opening("Bo") == "b"
