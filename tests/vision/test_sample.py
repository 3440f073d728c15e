"""SmolVLM-256M-Instruct, from a GGUF and its projector to answers about a picture in VLMPipeline."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest
from PIL import Image, ImageDraw

import gguf2ir
from examples.sample_vision import sample_vision_pair
from gguf2ir.npu.properties import for_vlm
from tests.support.marks import thorough

ON_THE_CPU = {"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 128, "MIN_RESPONSE_LEN": 64}


def draw(colour, shape):
    """Not of the encoder's size, so that GenAI stretches it."""
    picture = Image.new("RGB", (640, 480), "white")
    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.ellipse((170, 90, 470, 390), colour)
    else:
        pen.polygon([(320, 80), (150, 390), (490, 390)], colour)
    return ov.Tensor(np.array(picture))


@pytest.mark.parametrize("device", ["CPU", thorough("GPU"), thorough("NPU")])
def test_it_names_the_colour_and_the_shape(tmp_path, device):
    """The CPU runs every profile. The closing check compares the trained encoder with libmtmd once."""
    model, projector = sample_vision_pair()
    folder = gguf2ir.export(model, tmp_path / "out", mmproj=projector, device=device, verify=device == "CPU").output
    if device == "NPU":
        pipeline = genai.VLMPipeline(folder, "NPU", **for_vlm("NPU", ON_THE_CPU))
    else:
        pipeline = genai.VLMPipeline(folder, "CPU")
    for colour, shape in (("red", "circle"), ("blue", "triangle")):
        for question, word in (("What colour is the shape?", colour), ("What shape is this?", shape)):
            assert word in pipeline.generate(question, images=[draw(colour, shape)], max_new_tokens=12).texts[0].lower()
