"""Everything between a chat and its tokens, in both directions.

`prompt_encoder.py` is the entry point. `prompts/` renders messages with the chat template.
`replies/` constrains and parses the output, and `schemas/` turns JSON Schema into grammar rules.
A "special token" here is any of the tokenizer's `control_tokens`, whether or not it is hidden.
"""
