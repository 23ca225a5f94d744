mod attribute;
mod identity;
mod layer;
mod lifecycle;
mod nested_calls;
mod outcomes;
mod store_faults;
mod streams;
