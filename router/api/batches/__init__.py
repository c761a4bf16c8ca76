"""OpenAI's files and batches, and Anthropic's message batches, over the queue in `router.batch`."""
