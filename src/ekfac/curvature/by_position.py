"""A score's terms by position: what the weights' use at each of an example's tokens adds to it."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.layers.block import Block
from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import ExampleGradients
from ekfac.statistics.rows import Piece, Rows


def by_position(rows: Mapping[Block, Rows], others: Mapping[Block, Tensor], none: Tensor) -> Tensor:
    """The inner products of each block's (other, *matrix) with the gradients.

    They are as (position, other, example). `none` is that with one position, and zeros.
    """
    pieces = {block: _in_order(each) for block, each in rows.items()}
    positions = max((piece.positions for each in pieces.values() for piece in each), default=1)
    for block, each in pieces.items():
        if (found := [piece.positions for piece in each]) != [1] and set(found) - {positions}:
            raise _without_positions(block, f"has calls on {found} positions of {positions}")
    table, whole = none.repeat(positions, 1, 1), none.clone()
    live = table.new_zeros(positions, 1, table.shape[2], dtype=torch.bool)
    for block, each in pieces.items():
        for piece in each:
            terms = _of_piece(rows[block], piece, others[block]).to(table)
            if piece.positions == positions:
                table += terms
                live[:, 0] |= piece.layer.output_rows(piece.gy).any(-1).any(0).T.to(live.device)
            else:
                whole += terms
    # A layer that sees the example as a whole, as a classifier's head does, favours no position.
    live |= ~live.any(0)
    return table.addcmul_(whole / live.sum(0), live)


def _in_order(rows: Rows) -> list[Piece]:
    """The block's calls, with rows that were folded into the batch put back."""
    pieces = []
    for piece in rows.own + rows.lookups:
        if (whose := piece.row_examples) is not None:
            in_order = torch.arange(len(whose), device=whose.device) * rows.examples // len(whose)
            is_even = piece.layer.description.on_last_axis and not len(whose) % rows.examples
            if is_even and ((whose == in_order) | (whose < 0)).all():
                axes, size = piece.gy.ndim - 2, len(whose) // rows.examples
                x, gy = (t.flatten(0, axes).unflatten(0, (-1, size)) for t in (piece.x, piece.gy))
                piece = replace(piece, x=x, gy=gy, positions=size, aligned=True, row_examples=None)
        if piece.row_examples is not None or not piece.aligned:
            raise _without_positions(rows.block, "gets its rows in another order than the tokens'")
        pieces.append(piece)
    return pieces


def _without_positions(block: Block, fault: str) -> ValueError:
    return ValueError(
        f"by='token' needs the same positions in all layers, but layer {block.name!r} {fault}: "
        "fit the curvature with such layers in skip=, or pass by='layer'"
    )


def _of_piece(rows: Rows, piece: Piece, others: Tensor) -> Tensor:
    found = rows.zeros(piece.positions, len(others), rows.examples)
    width = piece.gy[0].numel() * (rows.shape.taps if rows.shape.sua else 1)
    for examples in rows.ranges(rows.examples, width):
        x, gy = rows.cut(piece, examples)
        if piece.layer.description.one_hot:
            found[:, :, examples] = _of_lookup(rows, piece, x, gy, others)
            continue
        start = 0
        for inputs, outputs in ExampleGradients(rows, None, None).row_pairs(piece.layer, x, gy):
            band = slice(start, start := start + inputs.shape[-2])
            for number, other in enumerate(others):
                terms = matmul(inputs.flatten(-3, -2), other.mT) * outputs.flatten(-3, -2)
                by_row = terms.sum(-1).reshape(-1, *inputs.shape[-3:-1]).sum(0)
                found[band, number, examples] = by_row.T
    return found


def _of_lookup(rows: Rows, piece: Piece, x: Tensor, gy: Tensor, others: Tensor) -> Tensor:
    """An embedding that is tied to an output head has the sides swapped."""
    tables = others[:, 0] if piece.layer in rows.block.lookups else others[:, 0].mT
    tokens, slopes = piece.layer.input_rows(x, gy)[0, :, :, 0].T, piece.layer.output_rows(gy)[0]
    is_padding = tokens == tables.shape[1]
    slopes = F.pad(slopes.transpose(0, 1), (0, int(rows.shape.bias))) * ~is_padding[..., None]
    return torch.stack([(t[tokens.masked_fill(is_padding, 0)] * slopes).sum(-1) for t in tables], 1)
