"""Follows a traced function, instruction by instruction, and has each one accounted for.

The function is stopped before the first instruction that cannot be, so all that it has done by then
is in the journal and can be undone.
"""

from __future__ import annotations

import dis
import gc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from framework.core.tensor import Tensor
from framework.jit import opcodes
from framework.jit.accounting import Accountant
from framework.jit.bytecode import Instruction, instructions_of
from framework.jit.frames import IS_READABLE, FrameView, own_variables
from framework.jit.guards import MISSING, Location
from framework.jit.instructions import InstructionListener, listening, report_instructions
from framework.jit.obstacles import Doubt, TraceObstacle
from framework.jit.provenance import is_library, is_own, is_symbolic
from framework.jit.purity import LAZY_IMPORT, PURE_INSIDE, interns, makes_generator
from framework.jit.watched_code import UNREPEATABLE, Watch, drives_gpu, eager_caller, watch_for_code
from framework.nn.layer import Layer
from prim.errors import NotConcreteError
from prim.operand import recording

_PROBE = compile("lambda: settings['rate']", "<probe>", "eval").co_consts[0]
_RECORDING = inspect.unwrap(recording).__code__
_WEAKREF_CALLBACKS = (
    "WeakSet.__init__.<locals>._remove",
    "WeakKeyDictionary.__init__.<locals>.remove",
    "WeakValueDictionary.__init__.<locals>.remove",
    "TraceCache.add.<locals>.forget",
    "finalize.__call__",
)


class Watcher:
    """Runs a function under `sys.settrace`. `originals` are its tensors, by their proxies."""

    def __init__(self, originals: Mapping[Tensor, Tensor]) -> None:
        self.accountant = Accountant(originals)
        # What stopped the function, which may have caught it.
        self.doubt: Doubt | None = None
        # A `NotConcreteError` that the function caught. It then went on as no real call would.
        self.caught: NotConcreteError | None = None
        self._is_in_cleanup = False
        self._is_on = False
        # Code of ours that is never watched, by id. Nearly every call is to some.
        self._ignored: dict[int, CodeType] = {}

    def call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function, and watch it."""
        debugger = sys.gettrace()
        self.accountant.call(function, [*args, *kwargs.values()])
        with listening():
            self._is_on = True
            sys.settrace(self._on_call)
            try:
                return function(*args, **kwargs)
            finally:
                self.accountant.made.close_generators(Doubt)
                self._is_on = False
                if sys.gettrace() == self._on_call:
                    sys.settrace(debugger)
                elif self.doubt is None:
                    self.doubt = Doubt(TraceObstacle.CANNOT_WATCH)

    def resume(self, frame: FrameType, listener: _FrameWatcher) -> None:
        """Watch again, after Python has switched off a trace function that raised."""
        if self._is_on:
            sys.settrace(self._on_call)
            frame.f_trace = listener

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        misses_cache = code is self.accountant.cached_code
        if (id(code) in self._ignored and not misses_cache) or self._is_in_cleanup:
            return None
        caller = getattr(frame.f_back, "f_trace", None)
        if type(caller) is not _FrameWatcher:
            caller = None
        callee = None if caller is None else caller.callee
        # Standard output may be written in Python, as a notebook's is.
        is_output = callee is print and code.co_name in ("write", "flush")
        if is_output or interns(callee) or _is_cleanup(code) or drives_gpu(frame):
            self._is_in_cleanup = True
            return self._on_cleanup
        doubt = None
        watch = watch_for_code(code, frame.f_globals)
        if misses_cache:
            doubt = Doubt(TraceObstacle.FILLS_CACHE, name=code.co_qualname)
        elif watch is Watch.NEVER:
            if (doubt := self._enter_own(frame, caller is not None)) is None:
                return None
        elif watch is Watch.WITH_CALLER and (caller is None or caller.has_vouched_for(frame)):
            return None
        frame.f_trace_lines = False
        report_instructions(frame)
        return _FrameWatcher(self, frame, caller, doubt)

    def _enter_own(self, frame: FrameType, is_caller_watched: bool) -> Doubt | None:
        """Account for a function of ours that is not watched."""
        code = frame.f_code
        if code.co_qualname in UNREPEATABLE:
            return Doubt(TraceObstacle.UNKNOWN_CALL, name=code.co_qualname)
        if code.co_qualname == "register_hook":
            # The hook would stay on a tensor that outlives the call.
            if not is_symbolic(FrameView(frame).variable(0)):
                return Doubt(TraceObstacle.UNKNOWN_CALL, name=code.co_qualname)
        elif code is _RECORDING:
            is_entry = frame.f_back is not None and frame.f_back.f_code.co_name == "__enter__"
            if is_entry and FrameView(frame).variable(0) is None and (name := eager_caller(frame)):
                return Doubt(TraceObstacle.UNKNOWN_CALL, name=name)
        elif code is Tensor.__repr__.__code__:
            if is_caller_watched:
                return Doubt(TraceObstacle.NOT_CONCRETE, message="The function prints a tensor")
        elif code is Layer._members.__code__:
            self.accountant.list_members(frame.f_locals["self"])
        elif code is Layer.__init__.__code__:
            self.accountant.made.add(frame.f_locals["self"])
        else:
            self._ignored[id(code)] = code
        return None

    def _on_cleanup(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_in_cleanup = event != "return"
        return self._on_cleanup


class _FrameWatcher(InstructionListener):
    """The trace function of one frame."""

    def __init__(
        self, watcher: Watcher, frame: FrameType, caller: _FrameWatcher | None, doubt: Doubt | None
    ) -> None:
        self._watcher = watcher
        self._accountant = watcher.accountant
        self._view = FrameView(frame)
        self._instructions = instructions_of(frame.f_code)
        self._caller = caller
        self._doubt = doubt
        self._is_library = is_library(frame.f_globals)
        self._is_own = self._is_library and is_own(frame.f_globals["__name__"])
        self._has_begun = False
        # How far from the top of the stack the last instruction may have left a new object.
        self._result: int | None = None
        self._unwinding: NotConcreteError | None = None
        # Whether the instruction at hand runs code that is not watched.
        self.is_opaque = False
        # What it calls, if any.
        self.callee: Any = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "opcode":
            try:
                self._step(frame, self._instructions[frame.f_lasti])
            except Doubt as doubt:
                self._stop(frame, doubt)
            except Exception as error:
                # An operand that the accountant could not even look at.
                self._stop(frame, Doubt(TraceObstacle.UNKNOWN_STEP, name=repr(error)))
        elif event == "exception":
            self._result = None
            if isinstance(argument[1], NotConcreteError):
                self._unwinding = argument[1]
        elif event == "return":
            frame.f_trace = None
            # The event also comes when an error ends the frame, but not at a RETURN instruction.
            opname = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            if self._unwinding and opname.startswith(("RETURN", "YIELD")):
                self._watcher.caught = self._unwinding

    def has_vouched_for(self, frame: FrameType) -> bool:
        """Say whether this library frame is the inside of a call that is known to be pure."""
        package = frame.f_globals["__name__"].partition(".")[0]
        return self.is_opaque and (package in PURE_INSIDE or makes_generator(self.callee))

    def _stop(self, frame: FrameType, doubt: Doubt) -> None:
        self._watcher.doubt = self._watcher.doubt or doubt
        if sys.version_info < (3, 12):
            # `finally` blocks run next. Python drops this object right after it stops tracing.
            frame.f_trace = _OnRelease(self._watcher.resume, frame, self)
        raise doubt

    def _step(self, frame: FrameType, instruction: Instruction) -> None:
        accountant = self._accountant
        view = self._view
        if not self._has_begun:
            self._has_begun = True
            self._begin(frame.f_code)
        holders = 2 if accountant.stores_result else 1
        accountant.stores_result = False
        below = self._result
        has_result = below is not None and below < instruction.depth
        if has_result and view.holders_of_top(instruction, below or 0) == holders:
            accountant.made.add(view.top(instruction, below or 0))
        opname = instruction.opname
        self._result = opcodes.MAY_MAKE.get(opname)
        self.is_opaque = False
        self.callee = None
        accountant.cached_code = None
        if opname in opcodes.LOCAL:
            if self._watcher.doubt is not None and "JUMP_BACKWARD" in opname:
                # The function has caught the doubt, and might try again for ever.
                raise self._watcher.doubt
            return
        if not self._is_library:
            accountant.spelling = instruction.spelling
        accountant.begins_count = instruction.begins_count
        accountant.ends_count = instruction.ends_count
        if opname in opcodes.SHALLOW:
            accountant.use(view.top(instruction, opcodes.SHALLOW[opname]), deep=False)
            self.is_opaque = True
        elif opname in opcodes.DEEP and (opname, instruction.arg) != opcodes.SUBSCRIPT:
            self._operate(instruction, view.operands(instruction, 1 - instruction.effect))
        elif (handler := _HANDLERS.get(opname)) is not None:
            self.is_opaque = bool(handler(self, frame, instruction))
        else:
            raise Doubt(TraceObstacle.UNKNOWN_STEP, name=opname)
        if instruction.ends_count:
            accountant.journal.end_count()

    def _begin(self, code: CodeType) -> None:
        if self._doubt is not None:
            raise self._doubt
        made = self._accountant.made
        self._accountant.enter(self._view.function)
        count = code.co_argcount + code.co_kwonlyargcount
        count += sum(bool(code.co_flags & x) for x in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        for index in range(count):
            is_unshared = self._view.owns_variable(index)
            value = self._view.variable(index)
            if type(value) is CellType and code.co_varnames[index] in code.co_cellvars:
                made.add(value)
                value = value.cell_contents
                is_unshared = False
            if is_unshared or self._was_made_for_this_call(code, index, value):
                made.add(value)

    def _was_made_for_this_call(self, code: CodeType, index: int, value: Any) -> bool:
        kind = type(value)
        if self._accountant.journal.was_found(value):
            return False
        if index == 0 and code.co_name == "__init__":
            # Code that is not watched calls an `__init__` only to make an object.
            is_new = self._caller is None or self._caller.is_opaque or kind is self._caller.callee
            return is_new and type(kind.__new__) is not FunctionType
        if self._caller is not None:
            return False
        if kind is list or kind is dict:
            return any(map(is_symbolic, value.values() if kind is dict else value))
        return kind.__name__ == "PyLayerContext" and is_own(kind.__module__)

    def _operate(self, instruction: Instruction, operands: list[Any]) -> None:
        # Joining two lists, or repeating one, only moves their items.
        is_join = instruction.opname == "BINARY_OP" and all(
            type(operand) in (list, tuple, int) for operand in operands
        )
        for operand in operands:
            self._accountant.use(operand, deep=not is_join, may_call=False)
        self.is_opaque = True

    def _global(self, frame: FrameType, instruction: Instruction) -> None:
        if self._is_own:
            return
        name = instruction.argval
        location = Location(dict.get, frame.f_globals, name, name)
        if type(location.read()) is LAZY_IMPORT and instruction.opname.startswith("LOAD"):
            eval(name, frame.f_globals)  # Python replaces it by what it imports.
        is_made = frame.f_globals in self._accountant.made
        if (location.read() if is_made else self._access(location, instruction)) is MISSING:
            self._accountant.journal.read(location._replace(owner=frame.f_builtins))

    def _name(self, frame: FrameType, instruction: Instruction) -> None:
        """Account for a name in the body of a class, or in an expression given to `eval`."""
        namespace = frame.f_locals
        name = instruction.argval
        if frame.f_code.co_name != "<module>":
            self._accountant.made.add_alone(namespace)
        if instruction.opname == "STORE_NAME":
            self._accountant.set_item(namespace, name, self._view.top(instruction))
            return
        if type(namespace) is not dict:
            raise Doubt(TraceObstacle.UNKNOWN_STEP, name=instruction.opname)
        self._accountant.get_item(namespace, name)
        if name not in namespace:
            self._global(frame, instruction)

    def _cell(self, frame: FrameType, instruction: Instruction) -> None:
        cell = self._view.variable(instruction.arg)
        is_closure = instruction.arg >= len(own_variables(frame.f_code))
        if is_closure and cell not in self._accountant.made and not self._is_own:
            self._access(Location(getattr, cell, "cell_contents", instruction.argval), instruction)

    def _access(self, location: Location, instruction: Instruction) -> Any:
        journal = self._accountant.journal
        if instruction.opname.startswith("LOAD"):
            return journal.read(location, instruction.begins_count)
        if instruction.opname.startswith("DELETE"):
            journal.read(location)  # Deleting it fails unless it is there.
        journal.write(location, instruction.ends_count)
        return None

    def _make_function(self, frame: FrameType, _: Instruction) -> None:
        for index, name in enumerate(own_variables(frame.f_code)):
            if name in frame.f_code.co_cellvars and type(self._view.variable(index)) is CellType:
                self._accountant.made.add(self._view.variable(index))

    def _catch(self, _: FrameType, instruction: Instruction) -> None:
        error = self._view.top(instruction)
        if not self._accountant.journal.was_found(error):
            self._accountant.made.add_alone(error)

    def _load_attribute(self, _: FrameType, instruction: Instruction) -> None:
        self._accountant.get_attribute(self._view.top(instruction), instruction.argval)

    def _load_super_attribute(self, _: FrameType, instruction: Instruction) -> None:
        function, cls, instance = self._view.operands(instruction, 3)
        if function is not super:
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name="super")
        self._accountant.get_attribute(super(cls, instance), instruction.argval)

    def _store_attribute(self, _: FrameType, instruction: Instruction) -> None:
        *value, owner = self._view.operands(instruction, -instruction.effect)
        self._accountant.assign_attribute(owner, instruction.argval, *value)

    def _load_item(self, _: FrameType, instruction: Instruction) -> bool:
        container, *key = self._view.operands(instruction, 1 - instruction.effect)
        return self._accountant.get_item(container, key[0] if len(key) == 1 else slice(*key))

    def _store_item(self, _: FrameType, instruction: Instruction) -> bool:
        value, container, *key = self._view.operands(instruction, -instruction.effect)
        return self._accountant.set_item(container, key[0] if len(key) == 1 else slice(*key), value)

    def _delete_item(self, _: FrameType, instruction: Instruction) -> bool:
        return self._accountant.set_item(*self._view.operands(instruction, 2))

    def _contains(self, _: FrameType, instruction: Instruction) -> bool:
        key, container = self._view.operands(instruction, 2)
        return self._accountant.get_item(container, key, "__contains__")

    def _is(self, _: FrameType, instruction: Instruction) -> None:
        self._accountant.compare_identities(*self._view.operands(instruction, 2))

    def _advance(self, _: FrameType, instruction: Instruction) -> bool:
        below = opcodes.ABOVE_ITERATOR + (instruction.opname == "SEND")
        iterator = self._view.top(instruction, below)
        self._accountant.use(iterator, deep=False)
        return type(iterator) is not GeneratorType

    def _hand_back(self, _: FrameType, instruction: Instruction) -> None:
        if self._caller is None or self._caller.is_opaque:
            self._accountant.use(self._view.top(instruction))

    def _call(self, _: FrameType, instruction: Instruction) -> bool:
        function, *args = self._view.operands(instruction, 1 - instruction.effect)
        if instruction.opname == "CALL_KW":
            args.pop()  # The keywords.
        elif instruction.opname == "CALL_FUNCTION_EX":
            positional, *named = args
            for packed in args:
                self._accountant.use(packed, deep=type(packed) not in (tuple, list, dict))
            is_listed = isinstance(positional, tuple | list)
            args = [*(positional if is_listed else ()), *(x for d in named for x in d.values())]
            if not is_listed:
                self._accountant.call(function, args)
                return True
        elif type(function) is FunctionType and function.__code__.co_name == "<genexpr>":
            # From Python 3.15 on, it calls `iter` before its frame is reported.
            self._accountant.use(args[0], deep=False)
            return True
        self.callee = function
        return self._accountant.call(function, args)

    def _match_class(self, _: FrameType, instruction: Instruction) -> bool:
        subject, cls, names = self._view.operands(instruction, 3)
        self._accountant.call(isinstance, [subject, cls])
        if isinstance(subject, cls):
            self._accountant.get_attribute(cls, "__match_args__")
            for name in (*getattr(cls, "__match_args__", ())[: instruction.arg], *names):
                self._accountant.get_attribute(subject, name)
        return True

    def _import(self, frame: FrameType, instruction: Instruction) -> bool:
        level, members = self._view.operands(instruction, 2)
        package = frame.f_globals.get("__package__")
        name = importlib.util.resolve_name("." * level + instruction.argval, package)
        self._accountant.import_module(name, members or ())
        return True

    def _intrinsic(self, _: FrameType, instruction: Instruction) -> bool:
        if instruction.arg not in opcodes.PURE_INTRINSICS:
            raise Doubt(TraceObstacle.UNKNOWN_STEP, name=instruction.opname)
        self._accountant.use(self._view.top(instruction), deep=False)
        return True


_HANDLERS: dict[str, Callable[[_FrameWatcher, FrameType, Instruction], bool | None]] = {
    opname: handler
    for opnames, handler in [
        ("LOAD_GLOBAL STORE_GLOBAL DELETE_GLOBAL", _FrameWatcher._global),
        ("LOAD_NAME STORE_NAME", _FrameWatcher._name),
        ("LOAD_DEREF STORE_DEREF DELETE_DEREF", _FrameWatcher._cell),
        ("PUSH_EXC_INFO", _FrameWatcher._catch),
        ("MAKE_FUNCTION", _FrameWatcher._make_function),
        ("LOAD_ATTR LOAD_METHOD IMPORT_FROM", _FrameWatcher._load_attribute),
        ("LOAD_SUPER_ATTR", _FrameWatcher._load_super_attribute),
        ("STORE_ATTR DELETE_ATTR", _FrameWatcher._store_attribute),
        ("BINARY_SUBSCR BINARY_SLICE BINARY_OP", _FrameWatcher._load_item),
        ("STORE_SUBSCR STORE_SLICE", _FrameWatcher._store_item),
        ("DELETE_SUBSCR", _FrameWatcher._delete_item),
        ("CONTAINS_OP", _FrameWatcher._contains),
        ("IS_OP", _FrameWatcher._is),
        ("FOR_ITER SEND", _FrameWatcher._advance),
        ("RETURN_VALUE YIELD_VALUE", _FrameWatcher._hand_back),
        ("CALL CALL_KW CALL_FUNCTION_EX", _FrameWatcher._call),
        ("MATCH_CLASS", _FrameWatcher._match_class),
        ("IMPORT_NAME", _FrameWatcher._import),
        ("CALL_INTRINSIC_1", _FrameWatcher._intrinsic),
    ]
    for opname in opnames.split()
}


class _OnRelease(partial[None]):
    """Makes its call when the last reference to it goes."""

    def __del__(self) -> None:
        self()


def can_watch() -> bool:
    """Say whether reads are seen.

    They are not at a debugger's prompt, nor in a Python whose frames we cannot read.
    """
    if not IS_READABLE:
        return False
    watcher = Watcher({})
    settings = {"rate": 1}
    watcher.call(FunctionType(_PROBE, {"settings": settings}), [], {})
    guards = watcher.accountant.journal.guards()
    settings["rate"] = 2
    return not guards.hold()


def _is_cleanup(code: CodeType) -> bool:
    """Say whether the garbage collector runs this code, and not the traced function."""
    if code.co_name == "__del__" or code.co_qualname in _WEAKREF_CALLBACKS:
        return True
    return any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)
