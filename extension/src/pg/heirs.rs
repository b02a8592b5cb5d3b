//! What a command does to a table's inheritance children, for the decoder.
//!
//! Postgres invalidates neither the grandchildren of a table that gains or loses a parent, nor the
//! parent of one that is dropped. So the command itself writes a [`Remark`].

use super::catalog::{self, When};
use super::decoding::{self, Remark};
use super::spi;

/// A command has given the child this parent or taken it away, or is about to drop the child.
pub(super) fn note_parent(child: u32, parent: u32) {
    if catalog::can_have_children(parent)
        && catalog::table_name(child, When::Midway).is_some()
        && spi::extension().is_some()
    {
        decoding::log_remark(parent, Remark::Rearranged);
    }
}

/// A command is about to drop the relation.
pub(super) fn note_drop(relation: u32) {
    catalog::parents(relation).into_iter().for_each(|parent| note_parent(relation, parent));
}

/// A command has added the column, and has yet to pass it on. A child that has one of its name keeps
/// that with its values, which from now on show in the parent.
pub(super) fn note_column(relation: u32, attnum: i16) {
    if !catalog::can_have_children(relation) || spi::extension().is_none() {
        return;
    }
    let columns = |relation| catalog::columns(relation, When::Midway).into_iter();
    let Some(added) = columns(relation).find(|column| column.attnum == attnum) else { return };
    let has_it = |(child, _)| columns(child).any(|column| column.name.data == added.name.data);
    if catalog::attachments(relation).into_iter().any(has_it) {
        decoding::log_remark(relation, Remark::Merged);
    }
}
