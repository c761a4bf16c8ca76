# Greedy generation. The questions are model-written and model-labelled.
task: baton_answers
dataset_path: json
dataset_kwargs:
  data_files: {test: answers.jsonl}
test_split: test
output_type: generate_until
description: "Question: What is the capital of Spain?\nAnswer: Madrid\n\nQuestion: How many legs does a dog have?\nAnswer: four\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs: {until: ["\n"], max_gen_toks: 16, do_sample: false, temperature: 0}
filter_list:
  - name: trimmed
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true, ignore_punctuation: true}
