#!/usr/bin/env bash
# Every arm of the study, then the test sweep. Stop it at any time: it resumes. REFLECTUNE_DATA names the data's folder.
set -euo pipefail
here=$(dirname "$0")

reflectune run --config "$here/dpo.yaml"
reflectune run --config "$here/shuffled.yaml"
reflectune run --config "$here/paper.yaml"
reflectune run --config "$here/fewer.yaml"
reflectune run --config "$here/test.yaml"
python "$here/causes.py"
