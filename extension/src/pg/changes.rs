//! `bq_cdc.catalog_changes`: what the catalog forgets, and what hiding depends on.
//!
//! Postgres keeps no former name of a column or a table, and no former parent. A worker that looked for
//! them could come too late, so the command itself writes a row. The table is read as a catalog is. Its
//! rows therefore appear at the same moment as the change, also to the decoder and after COMMIT PREPARED.
//!
//! Writing must not fail a user's DDL. It is a plain insert, with no SQL, no trigger and no unique index.

use std::collections::BTreeSet;
use std::ffi::CStr;

use bq_cdc_spec::binding::{Change, Sighting};
use pgrx::pg_sys::{self, Datum, NameData};

use super::catalog::{self, Lookup, When};
use super::relation::Relation;
use super::{lookup, process, spi, text};

const COLUMN_RENAMED: u8 = b'r';
const GENERATED: u8 = b'g';
const TABLE_RENAMED: u8 = b'n';
const DROPPED: u8 = b'd';
const DETACHED: u8 = b'p';
const ATTACHED: u8 = b'a';

/// A row as it is stored. `sql/11_configuration.sql` says what each kind has in it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Row {
    at: i64,
    relation: u32,
    other: u32,
    number: i32,
    attnum: i16,
    origin: i16,
    schema: NameData,
    name: NameData,
    other_name: NameData,
    kind: u8,
}

/// One of the extension's tables, by its column `relation`. `None` if it does not exist, as at an earlier version.
fn own_table(table: &CStr, index: &CStr) -> Option<Lookup> {
    // Without the extension, anyone could have made a schema of this name.
    spi::extension()?;
    // SAFETY: look-ups with C strings, which answer zero for what does not exist.
    unsafe {
        let find = |name: &CStr| lookup::any_relation(c"bq_cdc".as_ptr(), name.as_ptr());
        let catalog = Some(find(table)).filter(|&oid| oid != 0)?.into();
        // Decoding would look for the file that the index had at the time, which REINDEX deletes.
        let index = if pg_sys::HistoricSnapshotActive() { 0 } else { find(index) };
        Some(Lookup { catalog, index, key: pg_sys::get_attnum(catalog, c"relation".as_ptr()) })
    }
}

fn table() -> Option<Lookup> {
    own_table(c"catalog_changes", c"catalog_changes_relation")
}

/// Whether the extension has this table, or had it at the moment being decoded.
pub(super) fn are_noted() -> bool {
    table().is_some()
}

/// Oldest first.
fn rows(relation: u32, when: When) -> Vec<Row> {
    // SAFETY: the table's columns are those of `Row`, and none is NULL.
    let read = |table| unsafe { catalog::scan(table, relation, when, |row: &Row, _| Some(*row)) };
    let mut rows = table().map(read).unwrap_or_default();
    rows.sort_by_key(|row| row.number);
    rows
}

/// Whether the relation has options, or had some.
fn is_known(relation: u32) -> bool {
    let tables =
        [own_table(c"sources", c"sources_relation_key"), own_table(c"left_out", c"left_out_relation")];
    // SAFETY: nothing is read from the rows.
    let has_it =
        |table| unsafe { !catalog::scan(table, relation, When::Midway, |_: &(), _| Some(())).is_empty() };
    tables.into_iter().flatten().any(has_it)
}

/// Whether the relation is known, or has had another name or parent.
fn has_past(relation: u32) -> bool {
    is_known(relation) || rows(relation, When::Midway).iter().any(|row| row.kind != GENERATED)
}

/// Its former children are judged by its name, too.
fn may_have_had_children(relation: u32) -> bool {
    Relation::open(relation).is_some_and(|relation| relation.kind() == b'p' || relation.may_have_children())
}

fn record(mut row: Row) {
    const ROW_EXCLUSIVE: i32 = pg_sys::RowExclusiveLock as i32;
    let is_users = |names: [NameData; 2]| text::name(&names[0]) != "bq_cdc";
    let Some(table) =
        table().filter(|_| catalog::table_name(row.relation, When::Midway).is_some_and(is_users))
    else {
        return;
    };
    // The changes whose order matters hold an exclusive lock on the relation.
    row.number = rows(row.relation, When::Midway).last().map_or(1, |last| last.number.saturating_add(1));
    let name = |name: &NameData| Datum::from(std::ptr::from_ref(name));
    let mut values = [
        process::now().into(),
        row.relation.into(),
        row.other.into(),
        row.number.into(),
        row.attnum.into(),
        row.origin.into(),
        name(&row.schema),
        name(&row.name),
        name(&row.other_name),
        row.kind.into(),
    ];
    // SAFETY: there is a value of the right type for each column, and the names outlive the call.
    unsafe {
        let relation = pg_sys::try_relation_open(table.catalog, ROW_EXCLUSIVE);
        if !relation.is_null() {
            if (*(*relation).rd_att).natts as usize == values.len() {
                let tuple = pg_sys::heap_form_tuple(
                    (*relation).rd_att,
                    values.as_mut_ptr(),
                    [false; 10].as_mut_ptr(),
                );
                pg_sys::CatalogTupleInsert(relation, tuple);
            }
            pg_sys::relation_close(relation, ROW_EXCLUSIVE);
        }
    }
}

/// A command has just altered the relation, or with an attnum one of its columns.
pub(super) fn note_rename(relation: u32, attnum: i16) {
    if attnum == 0 {
        let [before, after] = [When::Then, When::Midway].map(|when| catalog::table_name(relation, when));
        if let Some(([schema, name], after)) = before.zip(after)
            && [schema.data, name.data] != after.map(|name| name.data)
        {
            record(Row { kind: TABLE_RENAMED, relation, schema, name, ..Row::default() });
        }
        return;
    }
    let find = |when| catalog::columns(relation, when).into_iter().find(|column| column.attnum == attnum);
    if let Some((before, after)) = find(When::Then).zip(find(When::Midway))
        && before.name.data != after.name.data
    {
        let (name, other_name) = (after.name, before.name);
        record(Row { kind: COLUMN_RENAMED, relation, attnum, name, other_name, ..Row::default() });
    }
}

/// A command has just given the column a default or an expression. DROP EXPRESSION would keep the values.
pub(super) fn note_expression(relation: u32, attnum: i16) {
    // Most have only a default, and a table may have very many of those.
    if Relation::open(relation).is_some_and(|relation| relation.is_ordinary_column(attnum)) {
        return;
    }
    let columns = catalog::columns(relation, When::Midway);
    let find = |attnum| columns.iter().find(|column| column.attnum == attnum);
    let Some(column) = find(attnum).filter(|column| column.generated != 0) else { return };
    for origin in catalog::origins(relation, attnum, When::Midway).into_iter().filter_map(find) {
        let (name, other_name) = (column.name, origin.name);
        record(Row {
            kind: GENERATED,
            relation,
            attnum,
            name,
            origin: origin.attnum,
            other_name,
            ..Row::default()
        });
    }
}

/// A command is about to drop the relation.
pub(super) fn note_drop(relation: u32) {
    if let Some([schema, name]) = catalog::table_name(relation, When::Midway)
        && (has_past(relation) || may_have_had_children(relation))
    {
        record(Row { kind: DROPPED, relation, schema, name, ..Row::default() });
        for other in catalog::ancestors(relation) {
            record(Row { kind: DETACHED, relation, other, ..Row::default() });
        }
    }
}

/// A command has just given the child this parent, or taken it away. True if a table's options are affected.
pub(super) fn note_parent(child: u32, parent: u32) -> bool {
    if !catalog::has_parent(child, parent) {
        // The parent may be dropped later, with nothing to show that it ever had a child.
        for other in std::iter::once(parent).chain(catalog::ancestors(parent)) {
            record(Row { kind: DETACHED, relation: child, other, ..Row::default() });
        }
        return false;
    } else if catalog::table_name(child, When::Midway).is_none() {
        return false;
    }
    let parts = catalog::attachments(child).into_iter().map(|(part, _)| part).chain([child]);
    let known: Vec<_> = parts.filter(|&part| has_past(part) || catalog::parents(part).len() > 1).collect();
    let wholes: BTreeSet<_> = catalog::parents(child).into_iter().flat_map(catalog::lineage).collect();
    for &other in &known {
        for &relation in &wholes {
            record(Row { kind: ATTACHED, relation, other, ..Row::default() });
        }
    }
    !known.is_empty()
}

/// The tables that may have or inherit options of their own, once for each time that they became partitions
/// or children of this one. They may have left since.
pub fn attached(root: u32) -> Vec<u32> {
    rows(root, When::Then).iter().filter(|row| row.kind == ATTACHED).map(|row| row.other).collect()
}

/// The names of the schemas that the relation is or has been in.
pub fn schemas(relation: u32) -> BTreeSet<String> {
    let former = rows(relation, When::Midway).into_iter().filter(|row| row.kind == TABLE_RENAMED);
    let present = catalog::table_name(relation, When::Midway).map(|[schema, _]| schema);
    former.map(|row| row.schema).chain(present).map(|schema| text::name(&schema)).collect()
}

/// The relation as it is, or was at the moment being decoded. It needs no lock.
pub fn sighting(relation: u32) -> Sighting {
    let mut sighting = Sighting { relation, ..Sighting::default() };
    if relation == 0 {
        return sighting;
    }
    // The columns first: a rename that commits in between then adds a name, and cannot hide one.
    let (names, columns) =
        (catalog::table_name(relation, When::Then), catalog::columns(relation, When::Then));
    for row in rows(relation, When::Then) {
        let (name, other_name) = (text::name(&row.name), text::name(&row.other_name));
        let change = match row.kind {
            COLUMN_RENAMED => Change::Renamed { column: (row.attnum, name), before: other_name },
            GENERATED => Change::Generated { column: (row.attnum, name), origin: (row.origin, other_name) },
            DROPPED => {
                sighting.place = Some((text::name(&row.schema), name));
                continue;
            }
            _ => continue,
        };
        sighting.changes.push((row.number, change));
    }
    sighting.exists = catalog::relation_kind(relation) != 0;
    sighting.place = names.map(|[schema, name]| (text::name(&schema), text::name(&name))).or(sighting.place);
    // A virtual generated column has no values to send.
    for column in columns.iter().filter(|column| column.generated != b'v') {
        sighting.columns.push((column.attnum, text::name(&column.name)));
        if column.generated != 0 {
            let origins = catalog::origins(relation, column.attnum, When::Then);
            sighting.generated.extend(origins.into_iter().map(|origin| (column.attnum, origin)));
        }
    }
    sighting
}
