"""A user's program. It knows only GenAI, of whichever release, and writes a line of JSON for each request."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai


class Collector(genai.StreamerBase):
    def __init__(self):
        super().__init__()
        self.tokens = []

    def write(self, token):
        self.tokens += np.ravel(token).tolist()
        return genai.StreamingStatus.RUNNING

    def end(self):
        pass


def load(pipeline, folder, device, properties):
    if "scheduler_config" in properties:
        scheduler = genai.SchedulerConfig()
        for name, value in properties["scheduler_config"].items():
            setattr(scheduler, name, value)
        properties["scheduler_config"] = scheduler
    if "draft_model" in properties:
        path, settings = properties["draft_model"]
        properties["draft_model"] = genai.draft_model(path, device, **settings)
    return getattr(genai, pipeline)(folder, device, **properties)


def ask(pipeline, prompt=None, images=None, texts=None, query=None, **settings):
    if query:
        return [score for _, score in sorted(pipeline.rerank(query, texts))]
    if texts:
        return pipeline.embed_documents(texts)
    config = genai.GenerationConfig(ignore_eos=True, apply_chat_template=False, **settings)
    if images is None:
        return pipeline.generate(ov.Tensor(prompt[None].copy()), config).tokens[0]
    collector = Collector()
    pipeline.generate(prompt, images=list(map(ov.Tensor, images)), generation_config=config, streamer=collector)
    return collector.tokens


def outcomes(arguments, requests):
    try:
        pipeline = load(*arguments)
    except RuntimeError as error:
        yield from [{"error": str(error)}] * len(requests)
        return
    for request in requests:
        try:
            yield {"answer": ask(pipeline, **request)}
        except RuntimeError as error:
            yield {"error": str(error)}


if __name__ == "__main__":
    with Path(sys.argv[2]).open("w", encoding="utf-8") as lines:
        for job in pickle.loads(Path(sys.argv[1]).read_bytes()):
            for outcome in outcomes(*job):
                print(json.dumps(outcome), file=lines, flush=True)
