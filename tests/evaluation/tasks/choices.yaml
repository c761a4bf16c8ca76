# Multiple choice, scored by log-likelihood. The questions are model-written and model-labelled.
task: baton_choices
dataset_path: json
dataset_kwargs:
  data_files: {test: choices.jsonl}
test_split: test
output_type: multiple_choice
description: "Here are some questions of general knowledge, each with its correct answer.\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
