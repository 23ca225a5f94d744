//! Statements with named parameters: write `{Id}` in a `format!`, and pass [`Values`] to run it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Dialect;
use crate::format::RecordId;
use crate::store::{Change, Owner, Row, Write, millis};

/// Marks a parameter in a template, and is followed by a letter that says which. No SQL text contains it.
const MARK: char = '\0';

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Param {
    Id,
    /// The owner that the key must have.
    Owner,
    NewOwner,
    Fingerprint,
    Status,
    DueIn,
    ExpiresIn,
    /// A record, or a journal's entry.
    Record,
    Input,
    /// The statement's one plain integer: a journal entry's number, a write's `Condition`, or the due time in a
    /// listing's cursor.
    Number,
    MaxOverdue,
}

impl Param {
    const ALL: [Self; 11] = {
        use Param::*;
        [Id, Owner, NewOwner, Fingerprint, Status, DueIn, ExpiresIn, Record, Input, Number, MaxOverdue]
    };
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MARK}{}", char::from(*self as u8 + b'a'))
    }
}

/// A parameter's value. It is bytes or integers and never a string, so it can be written into SQL without escaping.
#[derive(Debug, Clone)]
pub enum BoundValue<'a> {
    Bytes(Option<&'a [u8]>),
    Integer(i64),
    BytesArray(Vec<&'a [u8]>),
    IntegerArray(Vec<i64>),
}

/// The values for one statement's parameters. A field that is `None` is bound as null.
#[derive(Clone, Copy, Default)]
pub(crate) struct Values<'a> {
    pub(crate) id: Option<&'a [u8]>,
    /// With this, `Id` is an array.
    pub(crate) ids: Option<&'a [RecordId]>,
    pub(crate) owner: Option<&'a [u8]>,
    pub(crate) row: Option<&'a Row>,
    pub(crate) due_in: Duration,
    /// Is taken off `due_in`.
    pub(crate) backdated_by: Duration,
    pub(crate) expires_in: Duration,
    pub(crate) record: Option<&'a [u8]>,
    pub(crate) input: Option<&'a [u8]>,
    pub(crate) number: i64,
    pub(crate) max_overdue: Duration,
    /// With this, each parameter is an array that has an element for each write.
    pub(crate) batch: Option<&'a [Write]>,
}

impl<'a> Values<'a> {
    pub(crate) fn id(id: &'a RecordId) -> Self {
        Self { id: Some(id.as_bytes()), ..Self::default() }
    }

    pub(crate) fn with_row(self, row: &'a Row) -> Self {
        Self { row: Some(row), due_in: row.due_in, expires_in: row.expires_in, ..self }
    }

    pub(crate) fn of(write: &'a Write) -> Self {
        let of = |owner: &'a Owner| Self { owner: Some(owner.as_bytes()), ..Self::id(&write.id) };
        match &write.change {
            Change::Insert { row, input } => {
                Self { input: (!input.is_empty()).then_some(input), ..Self::id(&write.id).with_row(row) }
            }
            Change::Replace { owner, when, row, record } => {
                Self { record: record.as_deref(), number: *when as i64, ..of(owner).with_row(row) }
            }
            Change::Renew { owner, due_in, expires_in } => {
                Self { due_in: *due_in, expires_in: *expires_in, ..of(owner) }
            }
            Change::Append { owner, number, entry } => {
                Self { record: Some(entry), number: (*number).into(), ..of(owner) }
            }
            Change::Delete { owner, when } => Self { number: *when as i64, ..of(owner) },
            Change::Remove => Self::id(&write.id),
        }
    }

    /// Whether the values include a record, an input or a journal entry. Those are a user's data, and must stay out of
    /// a statement's text.
    pub(crate) fn has_payload(self) -> bool {
        self.record.or(self.input).is_some()
            || self.batch.is_some_and(|writes| writes.iter().any(|write| !write.payload().is_empty()))
    }

    /// The array of one parameter's values across `writes`. A missing value is an empty element, not a null.
    fn get_array(writes: &'a [Write], param: Param) -> BoundValue<'a> {
        let mut bytes = Vec::new();
        let mut numbers = Vec::new();
        for write in writes {
            match Self::of(write).get(param) {
                BoundValue::Bytes(element) => bytes.push(element.unwrap_or_default()),
                BoundValue::Integer(element) => numbers.push(element),
                BoundValue::BytesArray(_) | BoundValue::IntegerArray(_) => {}
            }
        }
        if numbers.is_empty() { BoundValue::BytesArray(bytes) } else { BoundValue::IntegerArray(numbers) }
    }

    fn get(self, param: Param) -> BoundValue<'a> {
        if let Some(writes) = self.batch {
            return Self::get_array(writes, param);
        }
        match param {
            Param::Id => match self.ids {
                Some(ids) => BoundValue::BytesArray(ids.iter().map(|id| &id.as_bytes()[..]).collect()),
                None => BoundValue::Bytes(self.id),
            },
            Param::Owner => BoundValue::Bytes(self.owner),
            Param::NewOwner => BoundValue::Bytes(self.row.map(|row| &row.owner.as_bytes()[..])),
            Param::Fingerprint => BoundValue::Bytes(self.row.map(|row| &row.fingerprint.as_bytes()[..])),
            Param::Status => BoundValue::Bytes(self.row.map(|row| &row.status[..])),
            Param::DueIn => BoundValue::Integer(millis(self.due_in) - millis(self.backdated_by)),
            Param::ExpiresIn => BoundValue::Integer(millis(self.expires_in)),
            Param::Record => BoundValue::Bytes(self.record),
            Param::Input => BoundValue::Bytes(self.input),
            Param::Number => BoundValue::Integer(self.number),
            Param::MaxOverdue => BoundValue::Integer(millis(self.max_overdue)),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Statement {
    template: String,
    params: Vec<Param>,
    /// The text to prepare, with the database's `$1` or `?` for each parameter.
    with_placeholders: Arc<str>,
    names_journal: bool,
    /// What `text_to_prepare` last gave, and for which classes.
    prepared_text: Mutex<([u32; 2], Arc<str>)>,
}

impl Statement {
    pub(super) fn new<D: Dialect>(template: String) -> Self {
        let param = |piece: &str| Param::ALL[usize::from(piece.as_bytes()[0] - b'a')];
        let params = template.split(MARK).skip(1).map(param).collect();
        let with_placeholders: Arc<str> = fill(&template, (1..).map(D::placeholder)).into();
        let prepared_text = Mutex::new(([0, 0], with_placeholders.clone()));
        Self { names_journal: template.contains("_journal"), template, params, with_placeholders, prepared_text }
    }

    /// Appends the tables' size classes as a comment, so that the driver's cache takes the text for a new statement. The
    /// same classes give the same text, so a table that shrinks and grows again adds nothing to the cache.
    pub(super) fn text_to_prepare(&self, [records, journal]: [u32; 2]) -> Arc<str> {
        let classes = [records, if self.names_journal { journal } else { 0 }];
        if classes == [0, 0] {
            return self.with_placeholders.clone();
        }
        let mut last = self.prepared_text.lock();
        if last.0 != classes {
            *last = (classes, format!("{} -- sizes {classes:?}", self.with_placeholders).into());
        }
        last.1.clone()
    }

    /// The values in the order of the placeholders.
    pub(crate) fn bind<'a>(&self, values: Values<'a>) -> Vec<BoundValue<'a>> {
        self.params.iter().map(|param| values.get(*param)).collect()
    }

    /// The statement with its values written out, as numbers and hex digits.
    pub(crate) fn inlined<D: Dialect>(&self, values: Values<'_>) -> String {
        fill(&self.template, self.bind(values).into_iter().map(literal::<D>))
    }
}

fn literal<D: Dialect>(value: BoundValue<'_>) -> String {
    let array = |elements: Vec<BoundValue<'_>>| {
        format!("ARRAY[{}]", elements.into_iter().map(literal::<D>).collect::<Vec<_>>().join(","))
    };
    match value {
        BoundValue::Bytes(Some(bytes)) => D::bytes_literal(&hex::encode(bytes)),
        BoundValue::Bytes(None) => "NULL".to_owned(),
        BoundValue::Integer(number) => number.to_string(),
        BoundValue::BytesArray(elements) => {
            array(elements.into_iter().map(|bytes| BoundValue::Bytes(Some(bytes))).collect())
        }
        BoundValue::IntegerArray(elements) => array(elements.into_iter().map(BoundValue::Integer).collect()),
    }
}

fn fill(template: &str, values: impl Iterator<Item = String>) -> String {
    let mut pieces = template.split(MARK);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.zip(values).fold(first, |text, (piece, value)| text + &value + &piece[1..])
}
