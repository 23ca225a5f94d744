mod attribute;
mod identity;
mod layer;
mod lifecycle;
mod outcomes;
mod store_faults;
mod streams;
