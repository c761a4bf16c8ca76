"""The durable job queue behind the batch API. Every router consumes from the same database.

A batch has *items*, and an item has a *task* until it has a result. A *lane* is the tasks of one
model and account. A router *claims* a task by taking a renewable lease on it (unrelated to a KV
lease), and ends the lease with an *ack*, which stores the result, or a *nack*, which requeues the
task. A task collects *strikes* when its worker or router is lost, and fails once it has too many.

The batches of OpenAI's and Anthropic's APIs, and files, are too large for one transaction. They are
*staged*: written a part at a time, and then made visible at once.
"""
