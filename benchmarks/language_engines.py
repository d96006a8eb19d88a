"""One engine's figures on a language model. A script, so that a peer neither needs nnjit nor pays for it.

language_engines.py ENGINE MODEL THREADS start|speed|perplexity, with token numbers as JSON on its input
language_engines.py quantize SOURCE TARGET KIND
"""

import itertools
import json
import os
import statistics
import sys
import time

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

POSITIONS, PROMPT, LONGEST = (64, 1024), 512, 1100
_TOKENS, _PROMPTS = 24, 2


class Nnjit:
    def __init__(self, path, threads):
        from nnjit.generation import Generator

        generator = Generator(path, threads, LONGEST)
        self.step, self.reset = generator.step, generator.reset


class GenAi:
    def __init__(self, path, threads):
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config = genai.Config(path)
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self._model = genai.Model(config)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=LONGEST)
        self._generator = genai.Generator(self._model, parameters)

    def step(self, tokens):
        self._generator.append_tokens(np.int32(tokens))
        return self._generator.get_logits().reshape(-1)

    def reset(self):
        self._generator.rewind_to(0)


class LlamaCpp:
    def __init__(self, path, threads):
        import llama_cpp

        self._api = llama_cpp
        self._model = llama_cpp.Llama(
            path, n_ctx=LONGEST, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
        )
        self.reset = self._model.reset

    def step(self, tokens):
        self._model.eval(tokens)
        logits = self._api.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(logits, [self._model.n_vocab()])


ENGINES = {"nnjit": Nnjit, "genai": GenAi, "llama.cpp": LlamaCpp}


def start(engine, tokens):
    engine.step([int(engine.step(tokens[:16]).argmax())])
    return {"second_token_at": time.time()}


def speed(engine, tokens):
    def seconds(part):
        began = time.perf_counter()
        engine.step(part).argmax()
        return time.perf_counter() - began

    figures, prompts = {}, []
    for position in POSITIONS:
        engine.reset()
        if position > PROMPT:
            prompts.append(seconds(tokens[:PROMPT]))
        engine.step(tokens[PROMPT * (position > PROMPT) : position - _TOKENS // 2])
        each = [seconds([token]) for token in tokens[position - _TOKENS // 2 : position + _TOKENS // 2]]
        figures[f"token_{position}"] = statistics.median(each)
    while len(prompts) < _PROMPTS:
        engine.reset()
        prompts.append(seconds(tokens[:PROMPT]))
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    return figures | {"prompt": min(prompts), "memory": peak}


def perplexity(engine, tokens):
    surprises = []
    for token, following in itertools.pairwise(tokens[: PROMPT + 1]):
        logits = engine.step([token]).astype(np.float64)
        surprises.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[following])
    return {"perplexity": float(np.exp(np.mean(surprises)))}


def quantize(source, target, kind):
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), parameters))


if __name__ == "__main__":
    if sys.argv[1] == "quantize":
        quantize(*sys.argv[2:])
    name, path, threads, task = sys.argv[1:]
    measure = {"start": start, "speed": speed, "perplexity": perplexity}[task]
    print(json.dumps(measure(ENGINES[name](path, int(threads)), json.load(sys.stdin))))
