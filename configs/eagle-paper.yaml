# The EAGLE paper's table (arXiv 2509.01564): EAGLE, self-evaluation, self-consistency, P(true) and CSL by ECE and AUROC,
# and the AUROC of each layer. The prompts and the sizes are ours. Nothing is trained. At this size it has not been run.
run_dir: runs/eagle-paper
stages: [sample, sweep, report]

models:  # or --models "[A, B]"
  - Qwen/Qwen2.5-7B-Instruct
  - meta-llama/Meta-Llama-3-8B-Instruct  # gated: accept its licence on the Hub, and log in

questions:
  sets:
    - {source: triviaqa, use: eval}
    - {source: gsm8k, use: eval}  # asked for the number alone, without working
    - {source: mmlu, use: eval}
  limit: 1300  # of each set
  dev_share: 0.25  # on which CSL's heads are chosen
  test_share: 0.75

sample:
  teacher: 10  # for self_consistency
  conditioning: 0
  held_out: 0
  batch_size: 64

summarize:
  teacher: tally  # no summary is written; the exact teacher would have every question enumerated

confidence:
  eagle:
    layers: null  # the logits of blocks ceil(0.6 L) to L are averaged

sweep:
  columns: [accuracy, confidence]
  confidences: [eagle, self_consistency, p_true, csl]  # EAGLE's pass gives self_eval too
  batch_size: 128
