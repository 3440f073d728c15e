"""Chat templates: made to render in OpenVINO GenAI, whose engine is minja, as they do in Jinja2."""
