#!/usr/bin/env bash
# Every arm of the study, then the test sweep. Stop it at any time: it resumes. REFLECTUNE_DATA names the data's folder.
set -euo pipefail
here=$(dirname "$0")

reflectune run --config "$here/dpo.yaml"
reflectune run --config "$here/shuffled.yaml"
reflectune run --config "$here/paper.yaml"
for limit in 200 600; do
  reflectune run --config "$here/fewer.yaml" --variant "limit-$limit" --questions.limit "$limit"
done
reflectune run --config "$here/test.yaml"
