from hypothesis import given
from hypothesis import strategies as st

from reflectune.data_gen.pairs import Candidate, choose_pairs, pair_reflections, shortlist
from reflectune.inference.generation import Listed
from reflectune.settings.stages import PairsSettings
from reflectune.summaries.baselines import CORRUPTIONS

SETTINGS = PairsSettings(margin=0.005, max_words=8, per_question=5)


def candidate(name, score, truth, text=None, **fields):
    return Candidate(name=name, text=text or name, score=score, share_score=truth, **fields)


def texts(pairs):
    return [(chosen.text, rejected.text) for chosen, rejected in pairs]


def test_a_pair_needs_the_margin_and_a_long_or_unreadable_summary_is_never_chosen():
    candidates = [
        candidate("attempt", 0.01, None, "word " * 9),
        candidate("attempt", 0.02, None, "junk", problem="unreadable"),
        candidate("teacher", 0.03, None, "good"),
        candidate("dropped", 0.031, None, "close"),
        candidate("greedy", 0.09, None, "worst"),
        candidate("attempt", 0.05, None, "own"),
    ]
    pairs, dropped = choose_pairs(candidates, SETTINGS)
    assert texts(pairs) == [("good", "own"), ("good", "worst")]
    assert dropped == {"invalid_preferred": 2, "within_margin": 1}


def test_the_judge_cannot_choose_a_corruption_or_false_certainty():
    candidates = [
        candidate("greedy", 0.01, -0.4),
        candidate("invented", 0.02, 0.05),
        candidate("teacher", 0.03, 0.1),
        candidate("swapped", 0.05, 0.02),
    ]
    pairs, dropped = choose_pairs(candidates, SETTINGS)
    assert texts(pairs) == [("teacher", "swapped")]
    assert dropped == {"corruption_preferred": 1, "share_score_disagrees": 1}


def test_greedy_wins_only_where_the_true_shares_support_it():
    for truth, expected in ((-0.5, []), (0.9, [("greedy", "attempt")])):
        candidates = [candidate("greedy", 0.01, truth), candidate("attempt", 0.05, -0.6, problem="unreadable")]
        assert texts(choose_pairs(candidates, SETTINGS)[0]) == expected


NAMES = st.sampled_from(["teacher", "greedy", "attempt", *CORRUPTIONS])


@given(st.lists(st.tuples(NAMES, st.floats(0, 0.1), st.floats(-1, 1)), min_size=1, max_size=9))
def test_both_scores_agree_on_every_pair_and_the_shortlist_keeps_the_same_winner(rows):
    candidates = [candidate(*row, text=f"text{index}") for index, row in enumerate(rows)]
    settings = PairsSettings(margin=0.005)
    listed, left_out = shortlist(candidates, settings, lambda one: one.text)
    assert len(listed) + left_out == len(candidates) or not listed
    pairs, every = choose_pairs(listed, settings)[0], choose_pairs(candidates, SETTINGS)[0]
    for chosen, rejected in pairs + every:
        assert chosen.name not in CORRUPTIONS
        assert chosen.share_score >= rejected.share_score
        tie = abs(rejected.score - chosen.score) < 0.005
        assert chosen.share_score > rejected.share_score if tie else rejected.score > chosen.score
        assert chosen == every[0][0]


def test_the_share_score_decides_where_the_judge_cannot_see_sureness():
    candidates = [candidate("teacher", 0.03, 0.81, "Paris (90%)"), candidate("scaled", 0.03, 0.45, "Paris (30%)")]
    assert texts(choose_pairs(candidates, SETTINGS)[0]) == [("Paris (90%)", "Paris (30%)")]


def test_reflections_are_ranked_by_the_judge_and_its_ties_by_the_share_score():
    def reflection(second, score, truth):
        return candidate("attempt", score, truth, second, listed=[Listed("Paris", 0.5, 5), Listed(second, 0.1, 1)])

    lists = [
        ("Lyon", 0.010, 0.2),
        ("Nice", 0.012, 0.3),
        ("Nice", 0.012, 0.3),
        ("Metz", 0.013, 0.3),
        ("Rome", 0.04, 0.9),
    ]
    pairs, dropped = pair_reflections([reflection(*one) for one in lists], SETTINGS)
    assert texts(pairs) == [("Lyon", "Rome"), ("Nice", "Rome"), ("Metz", "Rome"), ("Nice", "Lyon"), ("Metz", "Lyon")]
    assert dropped == {"within_margin": 1}
