"""The markup of reasoning and tool calls in a model's reply: learnt from its template, read, and enforced."""
