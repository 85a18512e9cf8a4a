"""The register tile that every matrix product here is made of, written as LLVM vector code.

The right side is packed in 32-bit words, each holding consecutive depths of one column: one float32, two bfloat16
or four bytes. A left side of the same narrow kind is multiplied word by word, with the processor's instruction for
that. For a left side of float32 the words are widened in registers, which is exact.

Each output is one sum taken in order, so a row's result does not depend on the rows beside it: batching
and chunking change no bit.
"""

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chiasm_kernels.cpu import codegen
from chiasm_kernels.cpu.codegen import FLOAT, FLOATS, INT8, INT32, INT64, WORDS, Array, rolled_loop, steps, words
from chiasm_kernels.cpu.jit import HAS_AVX512, LANES

# Two vectors a row: 12 accumulators fill AVX2's 16 registers, and 16 keep AVX-512's pipelines full.
TILE_ROWS = 8 if HAS_AVX512 else 6
PANEL_COLUMNS = 2 * LANES
PANEL_ROW_BYTES = 4 * PANEL_COLUMNS

# A short tile spends its spare registers on more panels: a core reads four streams faster than one.
PANEL_GROUPS = (1, 2, 4)

SCALE_DEPTH = 128  # int8 inputs have a scale for each run of this many, so an outlier spoils only its neighbours
BYTE_ZERO = 128  # int8 weights are kept unsigned, as the instruction wants one side

_LINE_BYTES = 64
_INSTRUCTIONS = {16: "vdpbf16ps", 8: "vpdpbusd"}


class _Tile:
    """Accumulators for `rows` rows of `left` times `vectors` vectors of columns."""

    def __init__(self, builder: Any, left: Array, right: Array, rows: int, vectors: int) -> None:
        self._builder = builder
        self._left_bits, self._right_bits = left.bits, right.bits
        # An empty asm hides the rows' spacing, or LLVM derives them again in the inner loop.
        pointers = (left.pointer(FLOAT, row) for row in range(rows))
        self._left_rows = [codegen.assembly(builder, "", "=r,0", each.type, each) for each in pointers]
        self._sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(vectors)] for _ in range(rows)]
        self.clear()

    def clear(self) -> None:
        for totals in self._sums:
            for total in totals:
                self._builder.store(FLOATS(None), total)

    def add(self, word: Any, rights: list[Any]) -> None:
        """`rights` has one word of depth for each vector."""
        builder, parts = self._builder, self._left_bits // self._right_bits
        for part in range(parts):
            index = builder.add(builder.mul(word, INT64(parts)), INT64(part))
            columns = [self._widened(each, part) if parts > 1 else builder.bitcast(each, FLOATS) for each in rights]
            for row, totals in zip(self._left_rows, self._sums, strict=True):
                left = codegen.spread(builder, builder.load(builder.gep(row, [index]), align=1))
                for right, total in zip(columns, totals, strict=True):
                    builder.store(self._product(left, right, builder.load(total)), total)

    def sums(self) -> Iterator[tuple[int, int, Any]]:
        for row, totals in enumerate(self._sums):
            for vector, total in enumerate(totals):
                yield row, vector, self._builder.load(total)

    def _product(self, left: Any, right: Any, total: Any) -> Any:
        if self._left_bits == 32:
            return codegen.multiply_add(self._builder, left, right, total)
        text = f"{_INSTRUCTIONS[self._left_bits]} $1, $2, $0"
        return codegen.assembly(self._builder, text, "=v,v,v,0", FLOATS, left, right, total)

    def _widened(self, packed: Any, part: int) -> Any:
        builder = self._builder
        if self._right_bits == 16:
            bits = builder.and_(packed, words(-(2**16))) if part else builder.shl(packed, words(16))
            return builder.bitcast(bits, FLOATS)
        signed = builder.xor(packed, words(0x80808080 - 2**32))
        return builder.sitofp(builder.ashr(builder.shl(signed, words(24 - 8 * part)), words(24)), FLOATS)


def _arrays(context: Any, builder: Any, signature: Any, values: Any) -> list[Array]:
    given = zip(signature.args, values, strict=True)
    return [Array(context, builder, kind, value) for kind, value in given if isinstance(kind, types.Array)]


def _cases(builder: Any, value: Any, cases: Any) -> Iterator[int]:
    """The caller's code lands once in the branch for each case."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", value, INT64(case))):
            yield case


def _multiply_panels(typing_context: Any, out: Any, left: Any, scales: Any, panels: Any, ahead: Any, pace: Any) -> Any:
    """out[rows, :group * PANEL_COLUMNS] = left[rows] @ panels[group, words, PANEL_COLUMNS * depths in a word].

    The group is one of PANEL_GROUPS, and rows * group is at most TILE_ROWS. Memory is prefetched from `ahead` bytes
    into each panel, `pace` bytes a word. `scales` go with int8 rows, and each row's last is an offset.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, scales, panels = _arrays(context, builder, signature, values)
        ahead, pace = values[-2:]

        def add_word(tile: _Tile, group: int, word: Any) -> None:
            rights = []
            for panel in range(group):
                wanted = builder.gep(panels.pointer(INT8, panel), [builder.add(ahead, builder.mul(word, pace))])
                for line in range(0, PANEL_ROW_BYTES, _LINE_BYTES):
                    codegen.prefetch(builder, builder.gep(wanted, [INT64(line)]))
                rights += [panels.load(WORDS, panel, word, half * LANES * 32 // panels.bits) for half in range(2)]
            tile.add(word, rights)

        def add_scaled_runs(tile: _Tile, group: int) -> None:
            for row, vector, _ in tile.sums():
                offset = scales.load(FLOAT, row, builder.sub(scales.shape[1], INT64(1)))
                out.store(codegen.spread(builder, offset), row, vector * LANES)
            with steps(builder, panels.shape[1], INT64(SCALE_DEPTH // 4)) as (start, length, run):
                tile.clear()
                with rolled_loop(builder, length) as word:
                    add_word(tile, group, builder.add(start, word))
                for row, vector, total in tile.sums():
                    exact = builder.sitofp(builder.bitcast(total, WORDS), FLOATS)
                    factor = codegen.spread(builder, scales.load(FLOAT, row, run))
                    so_far = out.load(FLOATS, row, vector * LANES)
                    out.store(codegen.multiply_add(builder, exact, factor, so_far), row, vector * LANES)

        for group in _cases(builder, panels.shape[0], PANEL_GROUPS):
            for rows in _cases(builder, out.shape[0], range(1, TILE_ROWS // group + 1)):
                tile = _Tile(builder, left, panels, rows, 2 * group)
                if left.bits == 8:
                    add_scaled_runs(tile, group)
                    continue
                with rolled_loop(builder, panels.shape[1]) as word:
                    add_word(tile, group, word)
                for row, vector, total in tile.sums():
                    out.store(total, row, vector * LANES)

    return types.void(out, left, scales, panels, types.int64, types.int64), generate


def _page_tiles(builder: Any, out: Array, left: Array, pages: Array, columns: list[Any]) -> Iterator[_Tile]:
    """Loop over the rows of `out` in tiles, and store each once the caller has added to it."""
    with steps(builder, out.shape[0], INT64(TILE_ROWS)) as (first_row, height, _):
        for rows in _cases(builder, height, range(1, TILE_ROWS + 1)):
            tile = _Tile(builder, left.below(first_row), pages, rows, len(columns))
            yield tile
            for row, vector, total in tile.sums():
                out.below(first_row).store(total, row, columns[vector])


def _page(builder: Any, table: Array, entry: Any) -> Any:
    last = builder.sub(table.shape[0], INT64(1))
    return builder.sext(table.load(INT32, codegen.least(builder, entry, last)), INT64)


def _multiply_keys(typing_context: Any, out: Any, left: Any, pages: Any, table: Any, width: Any) -> Any:
    """out = left @ pages[table] laid side by side, `width` columns each. May write PANEL_COLUMNS too far."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, pages, table = _arrays(context, builder, signature, values)
        width, vector_items = values[-1], INT64(LANES * 32 // pages.bits)
        page_vectors = builder.udiv(pages.shape[2], vector_items)

        def locate(vector: Any) -> tuple[Any, Any, Any]:
            """Its page, its first item there, and its column in `out`."""
            entry, lane = builder.udiv(vector, page_vectors), builder.urem(vector, page_vectors)
            column = builder.add(builder.mul(entry, width), builder.mul(lane, INT64(LANES)))
            return _page(builder, table, entry), builder.mul(lane, vector_items), column

        whole, rest = builder.udiv(out.shape[1], width), builder.urem(out.shape[1], width)
        rest_vectors = builder.udiv(builder.add(rest, INT64(LANES - 1)), INT64(LANES))
        with steps(builder, builder.add(builder.mul(whole, page_vectors), rest_vectors), INT64(2)) as (first, _, _):
            places = [locate(builder.add(first, INT64(offset))) for offset in range(4)]
            for tile in _page_tiles(builder, out, left, pages, [column for *_, column in places[:2]]):
                with rolled_loop(builder, pages.shape[1]) as word:
                    for page, item, _ in places[2:]:
                        codegen.prefetch(builder, pages.pointer(INT8, page, word, item))
                    tile.add(word, [pages.load(WORDS, page, word, item) for page, item, _ in places[:2]])

    return types.void(out, left, pages, table, types.int64), generate


def _multiply_values(typing_context: Any, out: Any, left: Any, pages: Any, table: Any, length: Any) -> Any:
    """out = left[:, :length] @ pages[table] laid one below another. Reads whole words, and writes whole panels."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, left, pages, table = _arrays(context, builder, signature, values)
        depths = 32 // pages.bits
        length = builder.udiv(builder.add(values[-1], INT64(depths - 1)), INT64(depths))
        with steps(builder, out.shape[1], INT64(PANEL_COLUMNS)) as (first, _, _):
            columns = [first, builder.add(first, INT64(LANES))]
            items = [builder.mul(column, INT64(depths)) for column in columns]
            for tile in _page_tiles(builder, out, left, pages, columns):
                with steps(builder, length, pages.shape[1]) as (start, used, entry):
                    page, later = (_page(builder, table, builder.add(entry, INT64(offset))) for offset in (0, 2))
                    with rolled_loop(builder, used) as word:
                        for item in items:
                            codegen.prefetch(builder, pages.pointer(INT8, later, word, item))
                        tile.add(builder.add(start, word), [pages.load(WORDS, page, word, item) for item in items])

    return types.void(out, left, pages, table, types.int64), generate


multiply_panels = intrinsic(_multiply_panels)
multiply_keys = intrinsic(_multiply_keys)
multiply_values = intrinsic(_multiply_values)
