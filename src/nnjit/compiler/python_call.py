"""The CPython builtin through which a plain run enters an image, in a fraction of a microsecond.

`call(inputs[, bound])` checks the arrays against a table of ports, makes the outputs, runs without the GIL
and returns them by name. For anything unusual it returns `None`, and Python takes the long way.
"""

from __future__ import annotations

from nnjit import limits
from nnjit.abi import NUMPY_FUNCTIONS, OBJECT_HEADER_BYTES, PYTHON_FUNCTIONS, CallWord, PortWord, Word
from nnjit.compiler.builtins import copy_bytes
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Condition, Index, Size, differs, equals, less
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.scheduler import Private

_TYPE, _DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = -1, 0, 1, 2, 5, 6
"""The words of a NumPy array, counted from the end of the header that all Python objects have."""
_DENSE, _WRITEABLE = 0x101, 0x400


def call(k: IRBuilder) -> None:
    """`call(table, arguments, count)`, with the signature of METH_FASTCALL."""
    _Call(k).emit()


class _Call:
    def __init__(self, k: IRBuilder) -> None:
        self.k, arguments = k, Words(k.parameter(1))
        self.table = table = Words(self._fields(k.parameter(0))[_DATA])
        self.words, self.none, self.inputs = Words(table[CallWord.WORDS]), table[CallWord.NONE], arguments[0]
        self.bound = Words(
            k.select(less(1, k.parameter(2)), arguments.address + 8, table.at(CallWord.DEFAULTS).address)
        )[0]
        self.arrays = self._python("PyTuple_New", table[CallWord.ALL])
        """An item for each port. It keeps them alive while other threads hold the GIL."""
        k.leave_if(less(self.arrays, 1), 0)

    def emit(self) -> None:
        k, table, words = self.k, self.table, self.words
        with k.loop(0, table[CallWord.ALL]) as index:
            port, is_input = self._port(index), less(index, table[CallWord.SOURCES])
            array = [self._python("PyTuple_GetItem", self.bound, index)]
            with k.when(equals(index, table[CallWord.SOURCES])), k.when(less(words[Word.IS_PREPARED], 1)):
                self._decline_if(differs(k.call(words[Word.CODE] + words[Private.PREPARE], words.address), 0))
            with k.when(is_input, array), k.when(equals(array[0], self.none), array):
                array[0] = self._given(index, port)
            with k.when(differs(array[0], self.none)):
                self._check(array[0], port, is_input)
            self._python("Py_IncRef", array[0])
            self._python("PyTuple_SetItem", self.arrays, index, array[0])
            with k.when(equals(array[0], self.none), array), k.when(less(port[PortWord.IS_LATE], 1), array):
                self._decline_if(is_input)
                excess = words[port[PortWord.NBYTES]] - table[CallWord.LARGEST_OUTPUT]
                with k.when(less(excess, 1), array):
                    array[0] = self._allocate(index, port)
                with k.when(less(0, excess), array):
                    array[0] = self._call_back(CallWord.TAKE_OUTPUT, index)
                    self._python("PyTuple_SetItem", self.arrays, index, array[0])
                    self._decline_if(equals(array[0], self.none))
            with k.when(differs(array[0], self.none)):
                words[port[PortWord.BASE]] = self._fields(array[0])[_DATA]
        self._run()
        self._return_results()
        for label, result in [("decline", self.none), ("fail", k.variable(0))]:
            k.label(label)
            self._python("Py_IncRef", result)  # It ignores a null pointer.
            self._python("Py_DecRef", self.arrays)
            k.leave_if(True, result)

    def _given(self, index: Size, port: Words) -> Index:
        """Return the caller's object for an input: from a dict, a list or a tuple, or the one argument."""
        k, table, inputs = self.k, self.table, self.inputs
        kind, found = self._fields(inputs)[_TYPE], [inputs, k.variable(1)]
        for container, name, key in [
            (CallWord.DICT, "PyDict", port[PortWord.NAME]),
            (CallWord.LIST, "PyList", index),
            (CallWord.TUPLE, "PyTuple", index),
        ]:
            with k.when(equals(kind, table[container]), found):
                found[1] = self._python(f"{name}_Size", inputs)
                self._decline_if(differs(found[1], table[CallWord.INPUTS]))
                found[0] = self._python(f"{name}_GetItem", inputs, key)
        self._decline_if(differs(k.select(differs(found[0], 0), found[1], -1), table[CallWord.INPUTS]))
        return found[0]

    def _check(self, array: Index, port: Words, is_input: Condition) -> None:
        """Decline unless kernels can use `array` as it is. Take an input's dynamic dimensions from it."""
        k, words, fields = self.k, self.words, self._fields(array)
        self._decline_if(differs(fields[_TYPE], self.table[CallWord.NDARRAY]))
        wanted = k.select(is_input, _DENSE, _DENSE | _WRITEABLE)
        self._decline_if(differs(fields[_FLAGS] & wanted, wanted))
        self._decline_if(differs(fields[_RANK] & 0xFFFF_FFFF, port[PortWord.RANK]))
        with k.when(differs(fields[_DTYPE], port[PortWord.DTYPE])):
            self._decline_if(
                less(self._python("PyArray_EquivTypes", fields[_DTYPE], port[PortWord.DTYPE]) & 1, 1)
            )
        with k.loop(0, port[PortWord.RANK]) as axis:
            word, size = port[PortWord.AXES + axis], Words(fields[_SHAPE])[axis]
            with k.when(differs(words[abs(word)], size)):
                # An execution, which gives no inputs, changes its shapes only when it is told to.
                self._decline_if(less(-1, k.select(differs(self.inputs, self.none), word, 0)))
                words[-word], words[Word.IS_PREPARED] = size, 0

    def _allocate(self, index: Size, port: Words) -> Index:
        k, table, shape = self.k, self.table, Words(self.k.stack(8 * limits.RANK.most).address)
        with k.loop(0, port[PortWord.RANK]) as axis:
            shape[axis] = self.words[port[PortWord.AXES + axis]]
        self._python("Py_IncRef", port[PortWord.DTYPE])
        form = table[CallWord.NDARRAY], port[PortWord.DTYPE], port[PortWord.RANK], shape.address
        array = self._python("PyArray_NewFromDescr", *form, 0, 0, 0, 0)
        self._fail_if(less(array, 1))
        self._python("PyTuple_SetItem", self.arrays, index, array)
        return array

    def _run(self) -> None:
        k, words = self.k, self.words
        thread = self._python("PyEval_SaveThread")
        status = k.call_system(words[Word.CODE] + words[Private.RUN], words.address, 0)
        self._python("PyEval_RestoreThread", thread)
        with k.when(differs(status, 0)):
            has_ended = self._call_back(CallWord.RESUME, status, self.arrays)
            self._python("Py_DecRef", has_ended)
            with k.when(equals(has_ended, self.none)):
                self._decline_if(True)

    def _call_back(self, function: int, number: Size, *objects: Index) -> Index:
        """Return a new reference to the result of the table's `function(context, *objects, number)`."""
        integer = self._python("PyLong_FromLongLong", number)
        self._fail_if(less(integer, 1))
        items = [self.table[CallWord.CONTEXT], *objects, integer]
        arguments = Words(self.k.stack(8 * len(items)).address)
        for position, item in enumerate(items):
            arguments[position] = item
        result = self._python("PyObject_Vectorcall", self.table[function], arguments.address, len(items), 0)
        self._python("Py_DecRef", integer)
        self._fail_if(less(result, 1))
        return result

    def _return_results(self) -> None:
        k, table, words = self.k, self.table, self.words
        with k.loop(table[CallWord.SOURCES], table[CallWord.RESULTS]) as index:
            port = self._port(index)
            with k.when(differs(port[PortWord.IS_LATE], 0)):
                nbytes, taken = words[port[PortWord.NBYTES]], [self.none]
                with k.when(less(table[CallWord.LARGEST_OUTPUT], nbytes), taken):
                    taken[0] = self._call_back(CallWord.TAKE_OUTPUT, index)
                    self._python("PyTuple_SetItem", self.arrays, index, taken[0])
                with k.when(equals(taken[0], self.none)):
                    source = words[port[PortWord.BASE]] + words[port[PortWord.OFFSET]]
                    copy_bytes(k, source, self._fields(self._allocate(index, port))[_DATA], nbytes)
        results = self._python("PyDict_New")
        self._fail_if(less(results, 1))
        with k.loop(table[CallWord.SOURCES], table[CallWord.RESULTS]) as index:
            array = self._python("PyTuple_GetItem", self.arrays, index)
            with k.when(
                differs(
                    self._python("PyDict_SetItem", results, self._port(index)[PortWord.NAME], array) & 1, 0
                )
            ):
                self._python("Py_DecRef", results)
                self._fail_if(True)
        Words(table[CallWord.COUNTER]).at(0).update("add", 1)
        self._python("Py_DecRef", self.arrays)
        k.leave_if(True, results)

    def _decline_if(self, condition: Condition) -> None:
        self.k.jump("decline", condition)

    def _fail_if(self, condition: Condition) -> None:
        self.k.jump("fail", condition)

    def _port(self, index: Size) -> Words:
        return Words(self.table.address + 8 * (CallWord.PORTS + index * PortWord.SIZE))

    def _fields(self, item: Index) -> Words:
        return Words(item + OBJECT_HEADER_BYTES)

    def _python(self, name: str, *arguments: Size) -> Index:
        position = CallWord.FUNCTIONS + [*PYTHON_FUNCTIONS, *NUMPY_FUNCTIONS].index(name)
        return self.k.call_system(self.table[position], *arguments)
