//! A stored value as a tree, in which each part knows where its bytes are.

use std::ops::Range;

use rmp::{Marker, decode};

use crate::function::codec::Form;

#[derive(Debug)]
pub(super) struct Node<'a> {
    pub(super) value: Value<'a>,
    pub(super) span: Range<usize>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Value<'a> {
    Nil,
    Bool(bool),
    /// Also a float that is a whole number.
    Integer(i128),
    /// The bits of an `f64`.
    Float(u64),
    /// A string or bytes.
    Text(&'a [u8]),
    /// An extension type, or `Some(None)`.
    Opaque(&'a [u8]),
    List(Vec<Node<'a>>),
    /// In order of key.
    Map(Vec<(Node<'a>, Node<'a>)>),
}

impl Value<'_> {
    /// How many items or entries it has.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::List(items) => items.len(),
            Self::Map(entries) => entries.len(),
            _ => 0,
        }
    }

    pub(super) fn text(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl<'a> Node<'a> {
    /// How many parts it has, itself included.
    pub(super) fn size(&self) -> usize {
        1 + match &self.value {
            Value::List(items) => items.iter().map(Self::size).sum(),
            Value::Map(entries) => entries.iter().map(|(key, value)| key.size() + value.size()).sum(),
            _ => 0,
        }
    }

    /// The codec must have written the bytes, which bounds their depth.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Parser { bytes, rest: bytes.strip_prefix(Form::of(bytes).prefix())? }.node()
    }
}

/// Two parts are equal wherever they are.
impl Ord for Node<'_> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.value.cmp(&other.value)
    }
}

impl PartialOrd for Node<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Eq for Node<'_> {}

struct Parser<'a> {
    bytes: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Parser<'a> {
    fn position(&self) -> usize {
        self.bytes.len() - self.rest.len()
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    fn node(&mut self) -> Option<Node<'a>> {
        // `format::explicit_some` puts this marker before each `Some`.
        let somes = self.rest.iter().take_while(|byte| Marker::from_u8(**byte) == Marker::Reserved).count();
        let markers = self.take(somes)?;
        let start = self.position();
        let value = match self.value()? {
            Value::Nil if somes > 0 => Value::Opaque(markers),
            value => value,
        };
        Some(Node { value, span: start..self.position() })
    }

    fn value(&mut self) -> Option<Value<'a>> {
        use Marker::*;
        let rest = &mut self.rest;
        Some(match Marker::from_u8(*rest.first()?) {
            Null => decode::read_nil(rest).map(|()| Value::Nil).ok()?,
            True | False => Value::Bool(decode::read_bool(rest).ok()?),
            FixPos(_) | FixNeg(_) | U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => {
                Value::Integer(decode::read_int(rest).ok()?)
            }
            F32 => number(decode::read_f32(rest).ok()?.into()),
            F64 => number(decode::read_f64(rest).ok()?),
            FixStr(_) | Str8 | Str16 | Str32 => {
                let len = decode::read_str_len(rest).ok()?;
                Value::Text(self.take(len as usize)?)
            }
            Bin8 | Bin16 | Bin32 => {
                let len = decode::read_bin_len(rest).ok()?;
                Value::Text(self.take(len as usize)?)
            }
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
                let len = decode::read_ext_meta(rest).ok()?.size;
                Value::Opaque(self.take(len as usize)?)
            }
            FixArray(_) | Array16 | Array32 => {
                let len = decode::read_array_len(rest).ok()?;
                Value::List((0..len).map(|_| self.node()).collect::<Option<_>>()?)
            }
            FixMap(_) | Map16 | Map32 => {
                let len = decode::read_map_len(rest).ok()?;
                let mut entries: Vec<_> =
                    (0..len).map(|_| Some((self.node()?, self.node()?))).collect::<Option<_>>()?;
                entries.sort_unstable();
                Value::Map(entries)
            }
            Reserved => return None,
        })
    }
}

fn number(float: f64) -> Value<'static> {
    let integer = float as i128;
    if integer as f64 == float && integer != i128::MAX {
        Value::Integer(integer)
    } else {
        Value::Float(float.to_bits())
    }
}
