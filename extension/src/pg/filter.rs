//! A row filter's expression: parsing it, and evaluating it for rows.
//!
//! Its columns become parameters, so one stored text serves after a rename, after a restore and for
//! partitions with any order of columns. Planning folds constants and thereby calls functions, so
//! every step goes through the [`gate`], as the filter's author.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Node, NodeTag, ParseState};
use pgrx::{PgSqlErrorCode, pg_guard};

use super::error::Raised;
use super::memory::Context;
use super::relation::{Attribute, Relation};
use super::row::{Deformed, Tuple};
use super::tree::{self, items};
use super::{gate, text, toast, watchdog};

/// Under these, a stored expression is printed and read, so it means the same in every session.
const STYLE: [(&CStr, &CStr); 8] = [
    (c"quote_all_identifiers", c"off"),
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"DateStyle", c"ISO, MDY"),
    (c"IntervalStyle", c"postgres"),
    (c"extra_float_digits", c"1"),
    (c"standard_conforming_strings", c"on"),
    (c"array_nulls", c"on"),
    (c"transform_null_equals", c"off"),
];

/// What an expression can refer to.
struct Scope<'a> {
    /// For the user's own text, the table's name and columns.
    table: Option<(String, &'a [Attribute])>,
    parameters: Vec<&'a Attribute>,
}

/// Checks a user's text. Gives its stored form, and the attnums of that form's parameters.
pub fn normalize(filter: &str, relation: &Relation, author: u32) -> Result<(String, Vec<i16>), Raised> {
    let attributes = relation.attributes();
    let mut scope = Scope { table: Some((relation.name(), &attributes)), parameters: Vec::new() };
    gate::forget_plans();
    // SAFETY: the setting exists and its value is copied. The expression has no Var, so printing it needs no context.
    let expression = gate::run(author, || unsafe {
        // The public functions pin the search path. This is the one that the session began with.
        let usual = CStr::from_ptr(pg_sys::GetConfigOptionResetString(c"search_path".as_ptr())).to_owned();
        gate::set(c"search_path", &usual);
        let expression = analyze(filter, &mut scope)?;
        STYLE.iter().for_each(|(name, value)| gate::set(name, value));
        Ok(text::string(pg_sys::deparse_expression(expression, null_mut(), false, false)))
    })??;
    Ok((expression, scope.parameters.iter().map(|attribute| attribute.attnum).collect()))
}

/// The expression's tree, in the current memory context.
fn analyze(filter: &str, scope: &mut Scope) -> Result<*mut Node, Raised> {
    let refuse = |code, message: &str| Err(Raised::new(code, message));
    // SAFETY: this mode of the parser gives one SelectStmt. `scope` outlives the parse state's use.
    unsafe {
        let parsed =
            pg_sys::raw_parser(text::to_server(filter), pg_sys::RawParseMode::RAW_PARSE_PLPGSQL_EXPR);
        let select = (*items::<pg_sys::RawStmt>(parsed)[0]).stmt.cast::<pg_sys::SelectStmt>();
        let (type_, targets) = (NodeTag::T_SelectStmt, (*select).targetList);
        let bare = pg_sys::SelectStmt { type_, targetList: targets, ..Default::default() };
        let raw = match items::<pg_sys::ResTarget>(targets)[..] {
            [only] if (*only).name.is_null() && pg_sys::equal(select.cast(), (&raw const bare).cast()) => {
                (*only).val
            }
            _ => {
                return refuse(
                    PgSqlErrorCode::ERRCODE_SYNTAX_ERROR,
                    "it must be one expression and nothing else",
                );
            }
        };
        let state = pg_sys::make_parsestate(null_mut());
        (*state).p_ref_hook_state = (&raw mut *scope).cast();
        match scope.table {
            Some(_) => (*state).p_pre_columnref_hook = Some(on_column),
            None => (*state).p_paramref_hook = Some(on_parameter),
        }
        // This kind refuses subqueries, aggregates, window functions and sets.
        let expression = gate::immutably(|| {
            pg_sys::transformExpr(state, raw, pg_sys::ParseExprKind::EXPR_KIND_INDEX_PREDICATE)
        });
        let expression = pg_sys::coerce_to_boolean(state, expression, c"row_filter".as_ptr());
        pg_sys::assign_expr_collations(state, expression);
        Ok(expression)
    }
}

/// Null makes the parser say that there is no such parameter.
fn parameter(scope: &Scope, number: usize) -> *mut Node {
    let Some(attribute) = scope.parameters.get(number.wrapping_sub(1)) else { return null_mut() };
    let parameter = pg_sys::Param {
        xpr: pg_sys::Expr { type_: NodeTag::T_Param },
        paramkind: pg_sys::ParamKind::PARAM_EXTERN,
        paramid: number as i32,
        paramtype: attribute.type_oid,
        paramtypmod: attribute.modifier,
        paramcollid: attribute.collation,
        location: -1,
    };
    // SAFETY: copies a complete node into the current memory context.
    unsafe { pg_sys::copyObjectImpl((&raw const parameter).cast()).cast() }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_parameter(
    state: *mut ParseState,
    reference: *mut pg_sys::ParamRef,
) -> *mut Node {
    // SAFETY: `analyze` set the hook's state, and Postgres passes a node.
    unsafe { parameter(&*(*state).p_ref_hook_state.cast(), (*reference).number as usize) }
}

/// Null makes the parser say that there is no such column.
#[pg_guard]
unsafe extern "C-unwind" fn on_column(
    state: *mut ParseState,
    reference: *mut pg_sys::ColumnRef,
) -> *mut Node {
    // SAFETY: `analyze` set the hook's state. The fields are nodes, and one without a name is a star.
    let (scope, names) = unsafe {
        let name = |field: *mut Node| text::string(super::compat::string_value(field));
        let names: Vec<_> = items((*reference).fields).into_iter().map(name).collect();
        (&mut *(*state).p_ref_hook_state.cast::<Scope>(), names)
    };
    let found = scope.table.as_ref().and_then(|(table, attributes)| {
        let (name, _) = names
            .split_last()
            .filter(|(_, qualifiers)| qualifiers.is_empty() || *qualifiers == [table.as_str()])?;
        attributes.iter().find(|attribute| attribute.name == *name)
    });
    let Some(attribute) = found else { return null_mut() };
    let place =
        scope.parameters.iter().position(|known| known.attnum == attribute.attnum).unwrap_or_else(|| {
            scope.parameters.push(attribute);
            scope.parameters.len() - 1
        });
    parameter(scope, place + 1)
}

/// A stored expression, ready for the tuples of one relation. It must be made anew when that is invalidated.
pub struct Predicate {
    author: u32,
    /// Where each parameter lies in a tuple, and whether it can be TOASTed.
    places: Vec<(usize, bool)>,
    program: *mut pg_sys::ExprState,
    frame: *mut pg_sys::ExprContext,
    row: Deformed,
    old: Deformed,
    scratch: Context,
    /// Holds `program` and `frame`.
    _plan: Context,
}

impl Predicate {
    /// `parameters` are columns of the relation.
    pub fn new(expression: &str, parameters: Vec<&Attribute>, author: u32) -> Result<Self, Raised> {
        let (plan, mut scope) = (Context::new(), Scope { table: None, parameters });
        // SAFETY: the steps of ExecPrepareExpr, in a context that lives as long as their result.
        // The gate puts the earlier context back. The list has room for each parameter.
        let compile = || unsafe {
            pg_sys::CurrentMemoryContext = plan.0;
            STYLE.iter().for_each(|(name, value)| gate::set(name, value));
            let expression = analyze(expression, &mut scope)?;
            // The stored text spells out every cast that its author saw.
            if tree::has_implicit_cast(expression) {
                let message =
                    "it needs a cast that it does not spell out, as when a column of it has changed its type";
                return Err(Raised::new(PgSqlErrorCode::ERRCODE_DATATYPE_MISMATCH, message));
            }
            // Before planning too, which would inline a function and so forget what it was declared as.
            let planned = (!pg_sys::contain_mutable_functions(expression))
                .then(|| pg_sys::expression_planner(expression.cast()))
                .filter(|planned| !pg_sys::contain_mutable_functions(planned.cast()))
                .ok_or_else(|| {
                    Raised::new(
                        PgSqlErrorCode::ERRCODE_INVALID_OBJECT_DEFINITION,
                        "it must be immutable, or a row could come and go without any change to it",
                    )
                })?;
            let frame = pg_sys::CreateStandaloneExprContext();
            let list = pg_sys::makeParamList(scope.parameters.len() as i32);
            for (index, attribute) in scope.parameters.iter().enumerate() {
                let blank =
                    pg_sys::ParamExternData { ptype: attribute.type_oid, isnull: true, ..Default::default() };
                (*list).params.as_mut_ptr().add(index).write(blank);
            }
            (*frame).ecxt_param_list_info = list;
            Ok((gate::immutably(|| pg_sys::ExecInitExpr(planned, null_mut())), frame))
        };
        gate::forget_plans();
        let (program, frame) = watchdog::watch(|| gate::run(author, compile))??;
        let places = scope
            .parameters
            .iter()
            .map(|attribute| (attribute.attnum as usize - 1, attribute.is_varlena))
            .collect();
        let (row, old) = (Deformed::default(), Deformed::default());
        Ok(Self { author, places, program, frame, row, old, scratch: Context::new(), _plan: plan })
    }

    /// Whether the expression is true of a tuple of the relation; of none, only if it has no columns.
    /// A large value that an update left alone is taken from `old`. An error's words may quote the row.
    pub fn passes(
        &mut self,
        relation: &Relation,
        tuple: Option<Tuple>,
        old: Option<Tuple>,
    ) -> Result<bool, Raised> {
        match tuple {
            Some(tuple) => self.row.fill(relation, tuple),
            None if self.places.is_empty() => {}
            None => return Ok(false),
        }
        if let Some(old) = old {
            self.old.fill(relation, old);
        }
        // SAFETY: each value is of its parameter's type and outlives the call. pgrx has no binding
        // for the inline ExecEvalExpr, so its boundary for errors is set here.
        let evaluate = || unsafe {
            for (index, &(place, is_varlena)) in self.places.iter().enumerate() {
                let is_left_alone =
                    |&value: &_| old.is_some() && is_varlena && toast::pointer(value).is_some();
                let value = self.row.get(place).and_then(|value| match is_left_alone(&value) {
                    true => self.old.get(place),
                    false => Some(value),
                });
                let parameter = (*(*self.frame).ecxt_param_list_info).params.as_mut_ptr().add(index);
                ((*parameter).value, (*parameter).isnull) =
                    (value.unwrap_or(pg_sys::Datum::null()), value.is_none());
            }
            let (program, frame, mut is_null) = (self.program, self.frame, true);
            (*frame).ecxt_per_tuple_memory = self.scratch.0;
            let verdict = (*program)
                .evalfunc
                .map(|run| pg_sys::ffi::pg_guard_ffi_boundary(|| run(program, frame, &mut is_null)));
            !is_null && verdict.is_some_and(|verdict| verdict.value() != 0)
        };
        self.scratch.scoped(|| watchdog::watch(|| gate::run(self.author, evaluate)))
    }
}
