"""Two savings in Triton's interpreter, which change no result."""

from dataclasses import replace


def quicken():
    from triton.runtime import interpreter

    # It works out every integer operation again in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` again at every call of a function inside a kernel. Once a launch is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_anew(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_anew, patch_once
