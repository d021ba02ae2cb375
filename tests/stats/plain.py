"""The plain bootstrap, one resample at a time, that the weighted statistics are tested against."""

import numpy as np

from reflectune.stats.intervals import weighted_bootstrap


def bootstrap(statistic, *columns):
    arrays = [np.asarray(column) for column in columns]
    rows = np.arange(len(arrays[0]))

    def each(weights):
        resamples = (np.repeat(rows, counts) for counts in weights.astype(int))
        return np.array([statistic(*(array[drawn] for array in arrays)) for drawn in resamples], dtype=float)

    return weighted_bootstrap(each, len(rows))
