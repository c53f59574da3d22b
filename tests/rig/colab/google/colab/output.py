"""JAX imports this wherever google.colab is loaded, for its debugger. Nothing here has a browser to talk to."""


def eval_js(script, ignore_result=False, timeout_sec=None):
    if not ignore_result:
        raise NotImplementedError("the stand-in has no browser")
