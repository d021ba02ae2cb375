"""A linear probe that reads the greedy answer's share from the hidden states after it."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.summaries.methods.hedged import greedy_percent, with_share
from reflectune.summaries.strategies import Role, StrategyInputs, Summary

_FOLDS = 5
_LEAST_QUESTIONS = 10


class Probe:
    """Shows how much the states hold. It needs them, so no stock server can run it."""

    role: Role = "baseline"
    needs: frozenset[str] = frozenset()

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        import numpy as np
        from sklearn.isotonic import IsotonicRegression
        from sklearn.linear_model import Ridge, RidgeCV
        from sklearn.model_selection import cross_val_predict
        from sklearn.preprocessing import StandardScaler

        training = inputs.training
        if len(training) < _LEAST_QUESTIONS:
            raise UserError(f"The probe needs {_LEAST_QUESTIONS} training questions; add some, or leave it out.")
        percents = np.array([greedy_percent(question, inputs) for question in training])
        scaler = StandardScaler().fit(states := inputs.states(training))
        # The fit is on a scale that spreads the many small shares. An isotonic map then gives the mean share.
        states, roots = scaler.transform(states), np.sqrt(percents)
        ridge = RidgeCV(alphas=np.logspace(1, 5, 9)).fit(states, roots)
        held_out = cross_val_predict(Ridge(alpha=ridge.alpha_), states, roots, cv=_FOLDS)
        to_percent = IsotonicRegression(out_of_bounds="clip").fit(held_out, percents)
        predicted = to_percent.predict(ridge.predict(scaler.transform(inputs.states(questions))))
        return [with_share(one, float(percent), inputs) for one, percent in zip(questions, predicted, strict=True)]
