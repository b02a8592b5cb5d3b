//! Writes tuples as cells. The decoder and the copiers share it, so a copy and a change cannot disagree.

use std::marker::PhantomData;

use bq_cdc_protocol::position::Lsn;
use bq_cdc_protocol::rows::{Action, Cell, EntryWriter, MAX_ROW_BYTES, Reader};
use bq_cdc_protocol::schema::{HASHED, Kind, NULLED, ROW_NUMBER, Schema, TABLEOID};
use pgrx::pg_sys::{self, Datum};

use super::cell::{self, Cause, Method, Origin, Printing};
use super::memory::Context;
use super::relation::{Attribute, Relation};
use super::{display, text, types};

/// A value that could not be written. Its row is then incomplete, and must be taken back.
pub struct Fault {
    pub column: String,
    pub cause: Cause,
}

/// A tuple of some relation, alive for `'a`.
#[derive(Clone, Copy)]
pub struct Tuple<'a>(pg_sys::HeapTuple, PhantomData<&'a ()>);

impl Tuple<'_> {
    /// # Safety
    /// The tuple is null, or stays alive for the chosen lifetime.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple) -> Option<Self> {
        (!tuple.is_null()).then_some(Self(tuple, PhantomData))
    }

    /// The relation that stores it. A decoded tuple does not say.
    fn table(self) -> Option<u32> {
        // SAFETY: the tuple is alive.
        Some(unsafe { (*self.0).t_tableOid }.to_u32()).filter(|&oid| oid != 0)
    }
}

struct Slot {
    name: String,
    index: usize,
    method: Method,
}

#[derive(Default)]
pub(super) struct Deformed {
    values: Vec<Datum>,
    nulls: Vec<bool>,
}

impl Deformed {
    pub(super) fn fill(&mut self, relation: &Relation, tuple: Tuple) {
        unsafe extern "C-unwind" {
            fn heap_deform_tuple(
                tuple: pg_sys::HeapTuple,
                descriptor: pg_sys::TupleDesc,
                values: *mut Datum,
                nulls: *mut bool,
            );
        }
        let descriptor = relation.descriptor();
        // SAFETY: the tuple belongs to the relation, and both arrays are as long as its descriptor.
        // Only a default for a column that the tuple lacks can raise an error, and needs pgrx's costly boundary.
        unsafe {
            self.values.resize((*descriptor).natts as usize, Datum::null());
            self.nulls.resize(self.values.len(), true);
            let (values, nulls) = (self.values.as_mut_ptr(), self.nulls.as_mut_ptr());
            let stored = u32::from((*(*tuple.0).t_data).t_infomask2) & pg_sys::HEAP_NATTS_MASK;
            match stored as usize >= self.values.len() {
                true => heap_deform_tuple(tuple.0, descriptor, values, nulls),
                false => pg_sys::heap_deform_tuple(tuple.0, descriptor, values, nulls),
            }
        }
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Datum> {
        (!self.nulls[index]).then(|| self.values[index])
    }
}

/// The plan for one relation's tuples. It must be made anew when the relation is invalidated.
pub struct RowWriter {
    slots: Vec<Slot>,
    /// The relation's OID, if the schema has it after the source's columns.
    tableoid: Option<u32>,
    /// If the schema ends in [`ROW_NUMBER`], whether this relation's rows have one. The others have zero.
    is_numbered: Option<bool>,
    logs_whole_rows: bool,
    /// Zero in a copy.
    commit: Lsn,
    origin: Origin,
    old: Deformed,
    new: Deformed,
    scratch: Context,
    /// Output functions keep their caches here.
    _functions: Context,
}

impl RowWriter {
    /// Writes the schema's columns from `leaf`, which is its table or a part of that. `None` if it lacks one.
    pub fn new(leaf: &Relation, schema: &Schema, printing: Printing, origin: Origin) -> Option<Self> {
        let (attributes, functions) = (leaf.attributes(), Context::new());
        let mut unused: Vec<_> = attributes.iter().collect();
        let mut slots = Vec::new();
        for column in schema.columns.iter().filter(|column| column.attnum > 0) {
            // Names that are not valid text can look the same here, so each column serves once.
            let attribute = unused.remove(unused.iter().position(|attribute| attribute.name == column.name)?);
            let (own, kind) = (attribute.kind(), column.kind);
            if ![own, attribute.as_text(), HASHED, NULLED].contains(&kind)
                && attribute.native().map(Kind::Native) != Some(kind)
                && !matches!((own, kind), (Kind::Text | Kind::Char, Kind::Bytea))
            {
                return None;
            }
            slots.push(Slot {
                name: column.name.clone(),
                index: attribute.attnum as usize - 1,
                method: Method::new(attribute, kind, printing, &functions),
            });
        }
        let tableoid = schema.column(TABLEOID).map(|_| leaf.oid());
        Some(Self {
            slots,
            tableoid,
            is_numbered: schema.column(ROW_NUMBER).map(|_| false),
            logs_whole_rows: leaf.identity() == b'f',
            commit: Lsn(0),
            origin,
            old: Deformed::default(),
            new: Deformed::default(),
            scratch: Context::new(),
            _functions: functions,
        })
    }

    /// Has each row numbered by its commit and its ordinal, if the schema has a column for that.
    pub fn numbering(mut self, is_numbered: bool) -> Self {
        self.is_numbered = self.is_numbered.and(Some(is_numbered));
        self
    }

    /// The rows that follow are of this commit.
    #[inline]
    pub fn within(&mut self, commit: Lsn) -> &mut Self {
        self.commit = commit;
        self
    }

    /// Writes one row. `leaf` is the relation that the plan was made for, and owns the tuples.
    /// An update that a filter has made an insert or a delete gives both, and only one is written.
    #[inline]
    pub fn write(
        &mut self,
        out: &mut EntryWriter,
        leaf: &Relation,
        (action, ordinal): (Action, u64),
        [old, new]: [Option<Tuple>; 2],
    ) -> Result<(), Box<Fault>> {
        if let Some(tuple) = old {
            self.old.fill(leaf, tuple);
        }
        if let Some(tuple) = new {
            self.new.fill(leaf, tuple);
        }
        // A query on a parent gives rows of its children too.
        let tableoid = self.tableoid.map(|leaf| new.or(old).and_then(Tuple::table).unwrap_or(leaf));
        let (old, new) = (old.map(|_| &self.old), new.map(|_| &self.new));
        let (new, sent_old) =
            (new.filter(|_| action != Action::Delete), old.filter(|_| action != Action::Insert));
        out.row(
            if action == Action::Update && self.logs_whole_rows { Action::WholeUpdate } else { action },
            ordinal,
        );
        for (image, earlier) in [(sent_old, None), (new, old)] {
            out.image(|out| {
                let Some(image) = image else { return Ok(()) };
                let limit = out.bytes().len() + MAX_ROW_BYTES;
                for Slot { name, index, method } in &mut self.slots {
                    let earlier = || earlier.and_then(|earlier| earlier.get(*index));
                    match image.get(*index) {
                        // SAFETY: the value is of the type that the method was chosen for.
                        Some(value) => unsafe {
                            cell::write(out, method, value, self.origin, earlier, limit, &self.scratch)
                                .map_err(|cause| Box::new(Fault { column: name.clone(), cause: *cause }))?
                        },
                        None => out.null(),
                    }
                }
                if let Some(oid) = tableoid {
                    out.fixed(i64::from(oid).to_le_bytes());
                }
                if let Some(is_numbered) = self.is_numbered {
                    let number = u128::from(self.commit.0) << 64 | u128::from(ordinal);
                    out.fixed(if is_numbered { number } else { 0 }.to_be_bytes());
                }
                Ok::<_, Box<Fault>>(())
            })?;
        }
        Ok(())
    }

    /// Whether a row may take long to write, however little comes of it.
    pub fn is_costly(&self) -> bool {
        self.slots.iter().any(|slot| slot.method.is_costly())
    }
}

/// For each text, the cell of a row that has it as its value of the column. The texts are read under the session's settings.
/// They are valid for the column's base type, whose input function runs no code of a user's.
pub fn cells_of(
    attribute: &Attribute,
    kind: Kind,
    printing: Printing,
    texts: &[String],
) -> Result<Vec<Vec<u8>>, Box<Fault>> {
    let (context, mut input, mut parameter) = (Context::new(), pg_sys::InvalidOid, pg_sys::InvalidOid);
    // SAFETY: each value is of the type that the method is chosen for, and lives in the context.
    context.scoped(|| unsafe {
        pg_sys::getTypeInputInfo(types::base_type(attribute.type_oid, -1).0, &mut input, &mut parameter);
        let read = |text: &String| {
            pg_sys::OidInputFunctionCall(input, text::to_server(text).cast_mut(), parameter, -1)
        };
        let (values, scratch) = (Vec::from_iter(texts.iter().map(read)), Context::new());
        let method = &mut Method::new(attribute, kind, printing, &context);
        let write = |value| {
            let mut out = EntryWriter::default();
            let written =
                cell::write(&mut out, method, value, Origin::Heap, || None, MAX_ROW_BYTES, &scratch);
            written
                .map(|()| out.bytes().to_vec())
                .map_err(|cause| Box::new(Fault { column: attribute.name.clone(), cause: *cause }))
        };
        display::as_ours(|| values.into_iter().map(write).collect())
    })
}

/// The cell that tuples older than the column show for it, if that is not NULL.
pub fn missing_cell(
    leaf: &Relation,
    attribute: &Attribute,
    kind: Kind,
    printing: Printing,
) -> Option<Vec<u8>> {
    let (context, mut out, mut is_null) = (Context::new(), EntryWriter::default(), true);
    // SAFETY: the attribute belongs to the relation. The value lives in a copy of its descriptor,
    // since a catalog look-up may rebuild the original.
    context.scoped(|| unsafe {
        let descriptor = pg_sys::CreateTupleDescCopyConstr(leaf.descriptor());
        let value = pg_sys::getmissingattr(descriptor, attribute.attnum.into(), &mut is_null);
        if !is_null {
            let method = &mut Method::new(attribute, kind, printing, &context);
            // No view can show such a default, so the table is copied again, and the copy says why it cannot.
            if cell::write(&mut out, method, value, Origin::Heap, || None, 0, &Context::new()).is_err() {
                out.oversize(0);
            }
        }
    });
    Some(out.bytes().to_vec())
        .filter(|cell| Reader(cell).cell(kind.width()).is_ok_and(|cell| cell != Cell::Null))
}
