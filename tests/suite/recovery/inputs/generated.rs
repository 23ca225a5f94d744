//! For generated pairs of types, a build either gets the value that the caller gave, or leaves the key.
//!
//! A type is a container of a container of a record, each one of the derived types below. Which ones they are is
//! chosen while the test runs.

use std::cell::Cell;
use std::collections::BTreeMap;

use once_tests::seeded;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde::{Deserialize, Deserializer, Serialize};

use super::Key;

/// The record's number, and those of the containers around it.
type Type = [usize; 3];
const RECORDS: usize = 10;
const CONTAINERS: usize = 8;

thread_local! {
    /// The type that the build that is running has.
    static TYPE: Cell<Type> = const { Cell::new([0; 3]) };
}

/// What a record asks for. A record without one of these fields means its default.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
struct Meaning {
    order: u64,
    part: u32,
    fee: u32,
    is_urgent: bool,
}

trait Generated: Sized {
    fn new(meanings: &mut impl Iterator<Item = Meaning>) -> Self;
    fn meanings(&self) -> Vec<Meaning>;
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
enum Speed {
    #[default]
    Usual,
    Urgent,
}

#[derive(Default, Serialize, Deserialize)]
enum LenientSpeed {
    #[default]
    #[serde(other)]
    Usual,
}

/// Takes each record as its number, its type, how a meaning is put in it, and how that is read back.
macro_rules! records {
    ($($number:literal $(#[$attribute:meta])* $name:ident { $($fields:tt)* } = $new:expr, $meaning:expr;)*) => {
        $(
            #[derive(Serialize, Deserialize)]
            $(#[$attribute])*
            struct $name { $($fields)* }
        )*

        #[derive(Serialize)]
        #[serde(untagged)]
        enum Record { $($name($name)),* }

        impl<'de> Deserialize<'de> for Record {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                match TYPE.get()[0] {
                    $($number => $name::deserialize(deserializer).map(Self::$name),)*
                    _ => unreachable!(),
                }
            }
        }

        impl Generated for Record {
            fn new(meanings: &mut impl Iterator<Item = Meaning>) -> Self {
                match TYPE.get()[0] {
                    $($number => Self::$name(meanings.next().map($new).unwrap()),)*
                    _ => unreachable!(),
                }
            }

            fn meanings(&self) -> Vec<Meaning> {
                match self { $(Self::$name(record) => Some(record).map($meaning).into_iter().collect()),* }
            }
        }
    };
}

fn order(order: u64) -> Meaning {
    Meaning { order, ..Meaning::default() }
}

fn part(number: u64, part: Option<u32>) -> Meaning {
    Meaning { part: part.unwrap_or_default(), ..order(number) }
}

fn if_any(part: u32) -> Option<u32> {
    (part != 0).then_some(part)
}

records! {
    0 Whole { order: u64 } = |it| Whole { order: it.order }, |it| order(it.order);
    1 Part { order: u64, part: Option<u32> } = |it| Part { order: it.order, part: if_any(it.part) }, |it| part(it.order, it.part);
    2 Sparse { order: u64, #[serde(skip_serializing_if = "Option::is_none")] part: Option<u32> }
        = |it| Sparse { order: it.order, part: if_any(it.part) }, |it| part(it.order, it.part);
    3 Aliased { order: u64, #[serde(alias = "part")] share: Option<u32> }
        = |it| Aliased { order: it.order, share: if_any(it.part) }, |it| part(it.order, it.share);
    4 Renamed { order: u64, share: Option<u32> }
        = |it| Renamed { order: it.order, share: if_any(it.part) }, |it| part(it.order, it.share);
    5 Fee { order: u64, #[serde(default)] fee: u32 }
        = |it| Fee { order: it.order, fee: it.fee }, |it| Meaning { fee: it.fee, ..order(it.order) };
    6 Rounded { order: f32 } = |it| Rounded { order: it.order as f32 }, |it| order(it.order as u64);
    7 Urgent { order: u64, #[serde(default)] speed: Speed }
        = |it| Urgent { order: it.order, speed: if it.is_urgent { Speed::Urgent } else { Speed::Usual } },
        |it| Meaning { is_urgent: it.speed == Speed::Urgent, ..order(it.order) };
    8 Lenient { order: u64, #[serde(default)] speed: LenientSpeed }
        = |it| Lenient { order: it.order, speed: LenientSpeed::Usual }, |it| order(it.order);
    9 #[serde(try_from = "serde_json::Value")] Picked { order: u64 } = |it| Picked { order: it.order }, |it| order(it.order);
}

impl TryFrom<serde_json::Value> for Picked {
    type Error = &'static str;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        value["order"].as_u64().map(|order| Self { order }).ok_or("no order")
    }
}

#[derive(Serialize, Deserialize)]
struct Field<T> {
    inner: T,
}

#[derive(Serialize, Deserialize)]
struct Flattened<T> {
    #[serde(flatten)]
    inner: T,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged<T> {
    Flag(bool),
    Inner(T),
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged<T> {
    Inner(T),
}

#[derive(Serialize, Deserialize)]
enum Variant<T> {
    Inner(T),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Container<const LEVEL: usize, T> {
    Bare(T),
    Field(Field<T>),
    Flattened(Flattened<T>),
    Untagged(Untagged<T>),
    Tagged(Tagged<T>),
    Variant(Variant<T>),
    List(Vec<T>),
    Map(BTreeMap<String, T>),
}

impl<'de, const LEVEL: usize, T: Deserialize<'de>> Deserialize<'de> for Container<LEVEL, T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match TYPE.get()[LEVEL] {
            0 => Deserialize::deserialize(deserializer).map(Self::Bare),
            1 => Deserialize::deserialize(deserializer).map(Self::Field),
            2 => Deserialize::deserialize(deserializer).map(Self::Flattened),
            3 => Deserialize::deserialize(deserializer).map(Self::Untagged),
            4 => Deserialize::deserialize(deserializer).map(Self::Tagged),
            5 => Deserialize::deserialize(deserializer).map(Self::Variant),
            6 => Deserialize::deserialize(deserializer).map(Self::List),
            _ => Deserialize::deserialize(deserializer).map(Self::Map),
        }
    }
}

impl<const LEVEL: usize, T: Generated> Generated for Container<LEVEL, T> {
    fn new(meanings: &mut impl Iterator<Item = Meaning>) -> Self {
        let inner = T::new(meanings);
        match TYPE.get()[LEVEL] {
            0 => Self::Bare(inner),
            1 => Self::Field(Field { inner }),
            2 => Self::Flattened(Flattened { inner }),
            3 => Self::Untagged(Untagged::Inner(inner)),
            4 => Self::Tagged(Tagged::Inner(inner)),
            5 => Self::Variant(Variant::Inner(inner)),
            6 => Self::List(vec![inner, T::new(meanings)]),
            _ => Self::Map([("a".into(), inner), ("b".into(), T::new(meanings))].into()),
        }
    }

    fn meanings(&self) -> Vec<Meaning> {
        match self {
            Self::Bare(inner)
            | Self::Field(Field { inner })
            | Self::Flattened(Flattened { inner })
            | Self::Untagged(Untagged::Inner(inner))
            | Self::Tagged(Tagged::Inner(inner))
            | Self::Variant(Variant::Inner(inner)) => inner.meanings(),
            Self::Untagged(Untagged::Flag(_)) => Vec::new(),
            Self::List(items) => items.iter().flat_map(T::meanings).collect(),
            Self::Map(entries) => entries.values().flat_map(T::meanings).collect(),
        }
    }
}

type Input = Container<2, Container<1, Record>>;

/// What the caller gave, and what the second build got. `None` if serde cannot write the first type.
async fn across_a_deploy(
    first: Type,
    second: Type,
    meanings: [Meaning; 4],
) -> Option<(Vec<Meaning>, Option<Vec<Meaning>>)> {
    TYPE.set(first);
    let input = Input::new(&mut meanings.into_iter());
    let given = input.meanings();
    let key = Key::of(input).await?;
    TYPE.set(second);
    let got = key.read_as::<Input>().await.map(|input| input.meanings());
    if got.is_none() {
        TYPE.set(first);
        assert_eq!(
            key.read_as::<Input>().await.map(|input| input.meanings()),
            Some(given.clone()),
            "its own build takes it"
        );
    }
    Some((given, got))
}

#[test]
fn a_build_gets_the_value_that_the_caller_gave_or_leaves_the_key() {
    let types = || (0..RECORDS, 0..CONTAINERS, 0..CONTAINERS).prop_map(Type::from);
    // Values are few, so that two fields often have the same one. The large order has no `f32`.
    let meaning = (prop::sample::select(&[7, 7, (1 << 24) + 1][..]), 0..2_u32, 0..2_u32, any::<bool>());
    let meaning = meaning.prop_map(|(order, part, fee, is_urgent)| Meaning { order, part, fee, is_urgent });
    let cases = (types(), types(), prop::bool::weighted(0.8), prop::array::uniform4(meaning));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (taken, left) = (Cell::new(0), Cell::new(0));
    let mut runner = TestRunner::new(ProptestConfig { cases: 1000, ..seeded() });
    let result = runner.run(&cases, |(first, other, keeps_containers, meanings)| {
        let second = if keeps_containers { [other[0], first[1], first[2]] } else { other };
        match runtime.block_on(across_a_deploy(first, second, meanings)) {
            Some((given, Some(got))) => {
                prop_assert_eq!(given, got);
                taken.update(|count| count + usize::from(first != second));
            }
            Some((_, None)) => left.update(|count| count + 1),
            None => {}
        }
        Ok(())
    });
    result.unwrap();
    assert!(taken.get() > 100 && left.get() > 100, "{taken:?} {left:?}");
}
