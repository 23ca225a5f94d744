//! Statements with named parameters: write `{Id}` in a `format!`, and pass [`Values`] to run it.

use std::fmt;
use std::sync::Arc;

use super::Dialect;
use crate::RecordId;
use crate::store::batch::Call;
use crate::store::{Claim, millis};

/// Comes before a parameter's number in a template. No SQL has it.
const MARK: char = '\0';

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Param {
    Id,
    Fingerprint,
    Owner,
    Lease,
    Retention,
    Ttl,
    Record,
    /// The owner whose lapsed lease may be taken over.
    DeadOwner,
    /// The number of a journal's entry, whose bytes are `Record`.
    Number,
    /// The ends of a range of ids.
    After,
    Until,
}

impl Param {
    const ALL: [Self; 11] = [
        Self::Id,
        Self::Fingerprint,
        Self::Owner,
        Self::Lease,
        Self::Retention,
        Self::Ttl,
        Self::Record,
        Self::DeadOwner,
        Self::Number,
        Self::After,
        Self::Until,
    ];
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MARK}{}", char::from(*self as u8 + b'a'))
    }
}

/// A parameter's value. None is ever a caller's text.
#[derive(Debug, Clone)]
pub enum Value<'a> {
    Bytes(Option<&'a [u8]>),
    Integer(i64),
    BytesArray(Vec<&'a [u8]>),
    IntegerArray(Vec<i64>),
}

/// The values of one call. Any that it lacks is null.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Values<'a> {
    pub(crate) id: Option<&'a RecordId>,
    pub(crate) claim: Option<&'a Claim>,
    pub(crate) record: Option<&'a [u8]>,
    pub(crate) dead_owner: Option<&'a [u8]>,
    pub(crate) number: u32,
    pub(crate) range: (&'a [u8], &'a [u8]),
    /// With this, each parameter is an array that has an element for each call.
    pub(crate) batch: Option<&'a [Call]>,
}

impl<'a> Values<'a> {
    pub(crate) fn id(id: &'a RecordId) -> Self {
        Self { id: Some(id), ..Self::default() }
    }

    pub(crate) fn claim(claim: &'a Claim) -> Self {
        Self { claim: Some(claim), ..Self::id(&claim.id) }
    }

    pub(crate) fn has_record(self) -> bool {
        self.record.is_some() || self.batch.is_some_and(|calls| calls.iter().any(|call| !call.record.is_empty()))
    }

    fn get_array(calls: &'a [Call], param: Param) -> Value<'a> {
        let (mut bytes, mut numbers) = (Vec::new(), Vec::new());
        for call in calls {
            match (Self { record: Some(&call.record), number: call.number, ..Self::claim(&call.claim) }).get(param) {
                Value::Bytes(element) => bytes.extend(element),
                Value::Integer(element) => numbers.push(element),
                Value::BytesArray(_) | Value::IntegerArray(_) => {}
            }
        }
        if numbers.is_empty() { Value::BytesArray(bytes) } else { Value::IntegerArray(numbers) }
    }

    fn get(self, param: Param) -> Value<'a> {
        if let Some(calls) = self.batch {
            return Self::get_array(calls, param);
        }
        match (param, self.claim) {
            (Param::Id, _) => Value::Bytes(self.id.map(|id| &id.as_bytes()[..])),
            (Param::Record, _) => Value::Bytes(self.record),
            (Param::DeadOwner, _) => Value::Bytes(self.dead_owner),
            (Param::After, _) => Value::Bytes(Some(self.range.0)),
            (Param::Until, _) => Value::Bytes(Some(self.range.1)),
            (Param::Number, _) => Value::Integer(self.number.into()),
            (Param::Fingerprint, Some(claim)) => Value::Bytes(Some(claim.fingerprint.as_bytes())),
            (Param::Owner, Some(claim)) => Value::Bytes(Some(claim.owner.as_bytes())),
            (Param::Lease, Some(claim)) => Value::Integer(millis(claim.lease)),
            (Param::Retention, Some(claim)) => Value::Integer(millis(claim.retention())),
            (Param::Ttl, Some(claim)) => Value::Integer(millis(claim.ttl)),
            (_, None) => Value::Bytes(None),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Statement {
    template: String,
    params: Vec<Param>,
    /// With the database's placeholders.
    pub(crate) prepared: Arc<str>,
}

impl Statement {
    pub(super) fn new<D: Dialect>(template: String) -> Self {
        let param = |piece: &str| Param::ALL[usize::from(piece.as_bytes()[0] - b'a')];
        let params = template.split(MARK).skip(1).map(param).collect();
        Self { prepared: fill(&template, (1..).map(D::placeholder)).into(), template, params }
    }

    /// The values in the order of the placeholders.
    pub(crate) fn bind<'a>(&self, values: Values<'a>) -> Vec<Value<'a>> {
        self.params.iter().map(|param| values.get(*param)).collect()
    }

    /// The statement with its values written out, as numbers and hex digits.
    pub(crate) fn inlined<D: Dialect>(&self, values: Values<'_>) -> String {
        fill(&self.template, self.bind(values).into_iter().map(literal::<D>))
    }
}

fn literal<D: Dialect>(value: Value<'_>) -> String {
    let array = |elements: Vec<Value<'_>>| {
        format!("ARRAY[{}]", elements.into_iter().map(literal::<D>).collect::<Vec<_>>().join(","))
    };
    match value {
        Value::Bytes(Some(bytes)) => D::bytes_literal(&hex::encode(bytes)),
        Value::Bytes(None) => "NULL".to_owned(),
        Value::Integer(number) => number.to_string(),
        Value::BytesArray(elements) => array(elements.into_iter().map(|bytes| Value::Bytes(Some(bytes))).collect()),
        Value::IntegerArray(elements) => array(elements.into_iter().map(Value::Integer).collect()),
    }
}

fn fill(template: &str, values: impl Iterator<Item = String>) -> String {
    let mut pieces = template.split(MARK);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.zip(values).fold(first, |text, (piece, value)| text + &value + &piece[1..])
}
