"""The special tokens and headers of Harmony, gpt-oss's format, for its prompts and its replies."""

START, END = "<|start|>", "<|end|>"
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
STOPS = ("<|return|>", "<|call|>")  # they end a reply, whereas `END` ends only a message
MARKERS = (START, END, CHANNEL, CONSTRAIN, MESSAGE, *STOPS)

ASSISTANT = f"{START}assistant"
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
COMMENTARY = f"{CHANNEL}commentary{MESSAGE}"
FINAL = f"{CHANNEL}final{MESSAGE}"
