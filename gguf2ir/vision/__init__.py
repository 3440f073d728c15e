"""Image encoders for VLMPipeline. GenAI has a contract for each family of models, and only this package knows them."""
