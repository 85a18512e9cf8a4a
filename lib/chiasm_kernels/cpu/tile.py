"""The register tile that every matrix product here is made of, written as LLVM vector code.

Each output is one sum taken in order, so a row's result does not depend on the rows beside it: batching
and chunking change no bit.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chiasm_kernels.cpu.jit import HAS_AVX512

# Two vectors a row: 12 accumulators fill AVX2's 16 registers, and 16 keep AVX-512's pipelines full.
TILE_ROWS = 8 if HAS_AVX512 else 6
PANEL_COLUMNS = 32 if HAS_AVX512 else 16
PAGE_COLUMNS = 16

# A short tile spends its spare registers on more panels: a core reads four streams faster than one.
PANEL_GROUPS = (1, 2, 4)

_PREFETCH_BYTES = 1024
_FLOAT, _INT16, _INT32, _INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


class _Array:
    """Addresses inside a Numba array whose last axis is contiguous."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder = builder
        self._data = builder.bitcast(array.data, cgutils.voidptr_t)
        self._strides = cgutils.unpack_tuple(builder, array.strides)
        self._strides[-1] = _INT64(kind.dtype.bitwidth // 8)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.is_bfloat16 = kind.dtype == types.uint16

    def pointer(self, pointee: Any, *indices: Any) -> Any:
        address = self._data
        for index, stride in zip(indices, self._strides, strict=False):
            offset = self._builder.mul(_INT64(index) if isinstance(index, int) else index, stride)
            address = self._builder.gep(address, [offset])
        return self._builder.bitcast(address, pointee.as_pointer())

    def load(self, pointee: Any, *indices: Any) -> Any:
        return self._builder.load(self.pointer(pointee, *indices), align=2)

    def below(self, first_row: Any) -> "_Array":
        view = copy.copy(self)
        view._data = self.pointer(ir.IntType(8), first_row)
        return view

    def row_pointers(self, rows: int) -> list[Any]:
        """One pointer a row. An empty asm hides their spacing, or LLVM re-derives them in the inner loop."""
        kind = _FLOAT.as_pointer()
        identity = ir.FunctionType(kind, [kind])
        return [self._builder.asm(identity, "", "=r,0", [self.pointer(_FLOAT, row)], False) for row in range(rows)]

    def has_length(self, length: int) -> Any:
        return self._builder.icmp_signed("==", self.shape[0], _INT64(length))


class _Tile:
    """The accumulators for `rows` rows of `out`, from `first_column` on."""

    def __init__(self, builder: Any, out: _Array, rows: int, columns: int, first_column: Any) -> None:
        self._builder = builder
        self._vector = ir.VectorType(_FLOAT, columns)
        self._targets = [out.pointer(self._vector, row, first_column) for row in range(rows)]
        self._sums = [cgutils.alloca_once_value(builder, self._vector(None)) for _ in range(rows)]

    def add_products(self, left_rows: list[Any], depth: Any, right_row: Any) -> None:
        builder, vector = self._builder, self._vector
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{vector.count}f32"
        )
        for row, total in zip(left_rows, self._sums, strict=True):
            lane = builder.insert_element(vector(None), builder.load(builder.gep(row, [depth])), _INT32(0))
            spread = builder.shuffle_vector(lane, lane, _constant(0, vector.count))
            builder.store(builder.call(multiply_add, [spread, right_row, builder.load(total)]), total)

    def store(self, accumulate: Any) -> None:
        builder = self._builder
        with builder.if_then(accumulate):
            for total, target in zip(self._sums, self._targets, strict=True):
                builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
        for total, target in zip(self._sums, self._targets, strict=True):
            builder.store(builder.load(total), target, align=4)


def _constant(value: int, count: int) -> Any:
    return ir.VectorType(_INT32, count)([value] * count)


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM leaves as written: unrolling a tile only spills addresses and slows compilation."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        body = builder.block
    module = builder.module
    hints = module.add_metadata([module.get_unique_name("loop"), module.add_metadata(["llvm.loop.unroll.disable"])])
    hints.operands = (hints, hints.operands[1])  # LLVM wants a loop's hints to start with themselves
    body.terminator.set_metadata("llvm.loop", hints)


@contextmanager
def _steps(builder: Any, total: Any, size: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over `total` in pieces of `size`, giving each one's start, length and number."""
    with cgutils.for_range_slice(builder, _INT64(0), total, size) as (start, number):
        rest = builder.sub(total, start)
        yield start, builder.select(builder.icmp_signed("<", rest, size), rest, size), number


def _load_panel_row(builder: Any, panels: _Array, panel: int, depth: Any) -> Any:
    ahead = builder.gep(panels.pointer(ir.IntType(8), panel, depth), [_INT64(_PREFETCH_BYTES)])
    prefetch = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.VoidType(), [ahead.type, _INT32, _INT32, _INT32]), "llvm.prefetch.p0"
    )
    builder.call(prefetch, [ahead, _INT32(0), _INT32(3), _INT32(1)])  # for reading, into every level, data
    floats = ir.VectorType(_FLOAT, PANEL_COLUMNS)
    if not panels.is_bfloat16:
        return panels.load(floats, panel, depth)
    # Each 32-bit word holds columns c and c + half, so that widening is one shift and one mask.
    half = PANEL_COLUMNS // 2
    words = panels.load(ir.VectorType(_INT32, half), panel, depth)
    low, high = builder.shl(words, _constant(16, half)), builder.and_(words, _constant(-(2**16), half))
    in_order = ir.VectorType(_INT32, PANEL_COLUMNS)(list(range(PANEL_COLUMNS)))
    return builder.bitcast(builder.shuffle_vector(low, high, in_order), floats)


def _load_page_row(builder: Any, pages: _Array, *indices: Any) -> Any:
    floats = ir.VectorType(_FLOAT, PAGE_COLUMNS)
    if not pages.is_bfloat16:
        return pages.load(floats, *indices)
    halves = pages.load(ir.VectorType(_INT16, PAGE_COLUMNS), *indices)
    words = builder.zext(halves, ir.VectorType(_INT32, PAGE_COLUMNS))
    return builder.bitcast(builder.shl(words, _constant(16, PAGE_COLUMNS)), floats)


def _multiply_panels(typing_context: Any, out: Any, left: Any, panels: Any, accumulate: Any) -> Any:
    """out[rows, :group * PANEL_COLUMNS] (+)= left[rows, depth] @ panels[group, depth, PANEL_COLUMNS].

    The group is one of PANEL_GROUPS, and rows * group is at most TILE_ROWS.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, panels = (_Array(context, builder, signature.args[i], values[i]) for i in range(3))
        for group in PANEL_GROUPS:
            for rows in range(1, TILE_ROWS // group + 1):
                with builder.if_then(builder.and_(out.has_length(rows), panels.has_length(group))):
                    tiles = [_Tile(builder, out, rows, PANEL_COLUMNS, i * PANEL_COLUMNS) for i in range(group)]
                    left_rows = left.row_pointers(rows)
                    with _rolled_loop(builder, left.shape[1]) as depth:
                        for panel, tile in enumerate(tiles):
                            tile.add_products(left_rows, depth, _load_panel_row(builder, panels, panel, depth))
                    for tile in tiles:
                        tile.store(values[3])

    return types.void(out, left, panels, types.boolean), generate


def _page_tiles(builder: Any, out: _Array, left: _Array, first_column: Any) -> Iterator[tuple[_Tile, list[Any]]]:
    """Loop over `out` in tiles. The caller's code lands once in the branch for each height."""
    with _steps(builder, out.shape[0], _INT64(TILE_ROWS)) as (first_row, height, _):
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, _INT64(rows))):
                tile = _Tile(builder, out.below(first_row), rows, PAGE_COLUMNS, first_column)
                yield tile, left.below(first_row).row_pointers(rows)
                tile.store(cgutils.false_bit)


def _multiply_keys(typing_context: Any, out: Any, left: Any, pages: Any, table: Any, width: Any) -> Any:
    """out = left @ pages[table] laid side by side, `width` columns each. May write one vector too far."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, pages, table = (_Array(context, builder, signature.args[i], values[i]) for i in range(4))
        with (
            _steps(builder, out.shape[1], values[4]) as (start, used, entry),
            _steps(builder, used, _INT64(PAGE_COLUMNS)) as (lane, _, _),
        ):
            page = builder.sext(table.load(_INT32, entry), _INT64)
            for tile, left_rows in _page_tiles(builder, out, left, builder.add(start, lane)):
                with _rolled_loop(builder, left.shape[1]) as depth:
                    tile.add_products(left_rows, depth, _load_page_row(builder, pages, page, depth, lane))

    return types.void(out, left, pages, table, types.int64), generate


def _multiply_values(typing_context: Any, out: Any, left: Any, pages: Any, table: Any) -> Any:
    """out = left @ pages[table] laid one below another. Writes whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, pages, table = (_Array(context, builder, signature.args[i], values[i]) for i in range(4))
        with _steps(builder, out.shape[1], _INT64(PAGE_COLUMNS)) as (lane, _, _):
            for tile, left_rows in _page_tiles(builder, out, left, lane):
                with _steps(builder, left.shape[1], pages.shape[1]) as (start, used, entry):
                    page = builder.sext(table.load(_INT32, entry), _INT64)
                    with _rolled_loop(builder, used) as offset:
                        row = _load_page_row(builder, pages, page, offset, lane)
                        tile.add_products(left_rows, builder.add(start, offset), row)

    return types.void(out, left, pages, table), generate


multiply_panels = intrinsic(_multiply_panels)
multiply_keys = intrinsic(_multiply_keys)
multiply_values = intrinsic(_multiply_values)
