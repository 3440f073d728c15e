"""llama.cpp's embeddings and scores, for texts framed as its server frames them."""

import numpy as np

from gguf2ir.llama.process import LlamaProcess
from gguf2ir.llama.vocabulary import token_roles, tokenize
from tests.support.tiny_encoders import RANK


def llama_embeddings(path, texts, pooling):
    with LlamaProcess([path]) as llama:
        return llama.call(_pooled, llama.call(tokenize, texts, True), pooling)


def llama_scores(path, query, documents, template=None):
    with LlamaProcess([path]) as llama:
        if template:
            rows = llama.call(tokenize, [template.format(query=query, document=text) for text in documents])
        else:
            roles = llama.call(token_roles)
            start, end, middle = [roles.bos] * roles.add_bos, [roles.eos] * roles.add_eos, [roles.sep] * roles.add_sep
            first, *others = llama.call(tokenize, [query, *documents], False, False)
            rows = [start + first + end + middle + second + end for second in others]
        return llama.call(_pooled, rows, RANK)[:, 0]


def _pooled(session, rows, pooling):
    import llama_cpp as ll

    settings = {"embeddings": True, "pooling_type": pooling, "type_k": ll.GGML_TYPE_F32, "type_v": ll.GGML_TYPE_F32}
    settings["flash_attn_type"] = ll.LLAMA_FLASH_ATTN_TYPE_DISABLED  # It would round to f16.
    settings |= dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), max(512, *map(len, rows)))
    width = 1 if pooling == RANK else ll.llama_model_n_embd_out(session.model)
    results = []
    for row in rows:
        with session.context(threads=1, **settings) as context:
            tokens = (ll.llama_token * len(row))(*row)
            assert ll.llama_decode(context.handle, ll.llama_batch_get_one(tokens, len(row))) == 0
            results.append(ll.llama_get_embeddings_seq(context.handle, 0)[:width])
    return np.array(results)
