//! The .proto files may only add to the API that `released.txt` records.
#![allow(clippy::unwrap_used)]

use prost::Message;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    FileDescriptorSet, field_descriptor_proto::Label,
};
use protox::file::{File, FileResolver};
use std::{collections::BTreeSet, env, fs};

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/released.txt");
const HEADER: &str = "# The released gRPC API. No line may change or go. This adds the new ones:\n\
                      #   RANQ_RELEASE_API=1 cargo test --test compatibility\n";

/// A line for each thing that a client depends on: on the wire, in JSON, or in generated code.
fn promises(files: &[FileDescriptorProto]) -> Vec<String> {
    let mut lines = Vec::new();
    for file in files.iter().filter(|file| !file.package().starts_with("google.")) {
        // Python imports a name from its file.
        let (scope, place) = (file.package(), file.name());
        for service in &file.service {
            let name = format!("{scope}.{}", service.name());
            lines.push(format!("service {name} in {place}"));
            lines.extend(service.method.iter().map(|rpc| {
                let side = |is_stream, kind: &str| {
                    format!("({}{})", if is_stream { "stream " } else { "" }, &kind[1..])
                };
                let input = side(rpc.client_streaming(), rpc.input_type());
                let output = side(rpc.server_streaming(), rpc.output_type());
                format!("  rpc {name}.{}{input} returns {output}", rpc.name())
            }));
        }
        lines.extend(of_types(&file.message_type, &file.enum_type, scope, place));
    }
    lines
}

fn of_types(
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    scope: &str,
    place: &str,
) -> Vec<String> {
    let mut lines = Vec::new();
    for message in messages.iter().filter(|message| !is_map_entry(message)) {
        let name = format!("{scope}.{}", message.name());
        lines.push(format!("message {name} in {place}"));
        lines.extend(message.field.iter().map(|field| {
            let (number, kind) = (field.number(), declared_type(field, message));
            format!("  field {name}.{} = {number}: {kind}{}", field.name(), own_json_name(field))
        }));
        lines.extend(of_types(&message.nested_type, &message.enum_type, &name, place));
    }
    for kind in enums {
        let name = format!("{scope}.{}", kind.name());
        lines.push(format!("enum {name} in {place}"));
        let values = kind.value.iter();
        lines.extend(values.map(|it| format!("  value {name}.{} = {}", it.name(), it.number())));
    }
    lines
}

fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|options| options.map_entry())
}

fn bare_type(field: &FieldDescriptorProto) -> String {
    match field.type_name().strip_prefix('.') {
        Some(name) => name.into(),
        None => field.r#type().as_str_name().trim_start_matches("TYPE_").to_lowercase(),
    }
}

fn declared_type(field: &FieldDescriptorProto, message: &DescriptorProto) -> String {
    let kind = bare_type(field);
    let mut entries = message.nested_type.iter().filter(|nested| is_map_entry(nested));
    if let Some(entry) = entries.find(|entry| kind.ends_with(&format!(".{}", entry.name()))) {
        return format!("map<{}, {}>", bare_type(&entry.field[0]), bare_type(&entry.field[1]));
    }
    match field.oneof_index {
        _ if field.label() == Label::Repeated => format!("repeated {kind}"),
        _ if field.proto3_optional() => format!("optional {kind}"),
        Some(at) => format!("{kind} in oneof {}", message.oneof_decl[at as usize].name()),
        None => kind,
    }
}

fn own_json_name(field: &FieldDescriptorProto) -> String {
    let mut words = field.name().split('_').filter(|word| !word.is_empty());
    let first = words.next().unwrap_or_default().to_owned();
    let usual = words.fold(first, |name, word| name + &word[..1].to_uppercase() + &word[1..]);
    match field.json_name.as_ref().filter(|name| **name != usual) {
        Some(name) => format!(", in JSON {name}"),
        None => String::new(),
    }
}

/// The text of a record with all of these files' promises, or else the lines that they break.
fn extend(record: &str, files: &[FileDescriptorProto]) -> Result<String, Vec<String>> {
    let now = promises(files);
    let kept = BTreeSet::from_iter(now.iter().map(|line| line.trim()));
    let recorded = record.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    let broken = Vec::from_iter(recorded.filter(|line| !kept.contains(line)).map(String::from));
    if broken.is_empty() { Ok(format!("{HEADER}{}\n", now.join("\n"))) } else { Err(broken) }
}

#[test]
fn the_released_api_is_kept() {
    let files = FileDescriptorSet::decode(ranq_proto::DESCRIPTORS).unwrap().file;
    let record = fs::read_to_string(RELEASED).unwrap();
    assert!(record.contains("rpc ranq.v1.Jobs.SubmitJob("), "{RELEASED} has lost its lines");
    let extended = extend(&record, &files).unwrap_or_else(|broken| {
        panic!("released clients rely on these; put them back, and add beside them:\n{broken:#?}")
    });
    if env::var("RANQ_RELEASE_API").is_ok_and(|value| value == "1") {
        fs::write(RELEASED, extended).unwrap();
    }
}

const SAMPLE: &str = "syntax = 'proto3'; package p;
    service Shop { rpc Buy(Order) returns (Order); rpc Watch(Order) returns (stream Order); }
    message Order {
      uint64 id = 1; optional string note = 2; repeated Size sizes = 3; map<string, uint32> parts = 4;
      oneof payer { string user = 5; string team = 6; }
      message Line { bool gift = 1; }
    }
    message Unused {}
    enum Size { SMALL = 0; LARGE = 1; }";

struct Text(String);

impl FileResolver for Text {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        File::from_source(name, &self.0)
    }
}

fn compile(name: &str, text: &str) -> Vec<FileDescriptorProto> {
    let mut compiler = protox::Compiler::with_file_resolver(Text(text.into()));
    compiler.open_file(name).unwrap().file_descriptor_set().file
}

fn sample_record() -> String {
    extend("", &compile("a.proto", SAMPLE)).unwrap()
}

fn after_edit(from: &str, to: &str) -> Result<String, Vec<String>> {
    assert!(SAMPLE.contains(from), "{from}");
    extend(&sample_record(), &compile("a.proto", &SAMPLE.replace(from, to)))
}

#[test]
fn each_kind_of_break_is_named() {
    for (from, to, broken) in [
        ("uint64 id = 1;", "", "field p.Order.id = 1: uint64"),
        ("uint64 id = 1;", "reserved 1;", "field p.Order.id"),
        ("id = 1", "id = 9", "field p.Order.id"),
        ("id = 1", "key = 1", "field p.Order.id"),
        ("id = 1", "id = 1 [json_name = 'key']", "field p.Order.id"),
        ("uint64 id", "int64 id", "field p.Order.id"),
        ("uint64 id", "repeated uint64 id", "field p.Order.id"),
        ("optional string", "string", "field p.Order.note = 2: optional string"),
        ("repeated Size", "repeated Unused", "field p.Order.sizes = 3: repeated p.Size"),
        ("uint32>", "string>", "field p.Order.parts = 4: map<string, uint32>"),
        ("string team = 6; }", "} string team = 6;", "field p.Order.team = 6: string in oneof"),
        ("oneof payer", "oneof buyer", "field p.Order.user"),
        ("bool gift", "bytes gift", "field p.Order.Line.gift"),
        ("LARGE = 1;", "", "value p.Size.LARGE = 1"),
        ("LARGE = 1", "LARGE = 2", "value p.Size.LARGE"),
        ("LARGE", "BIG", "value p.Size.LARGE"),
        ("Size", "Fit", "enum p.Size"),
        ("message Unused {}", "", "message p.Unused"),
        ("Unused", "Spare", "message p.Unused"),
        ("rpc Buy(Order) returns (Order);", "", "rpc p.Shop.Buy(p.Order) returns (p.Order)"),
        ("Buy", "Get", "rpc p.Shop.Buy"),
        ("Buy(Order)", "Buy(Unused)", "rpc p.Shop.Buy"),
        ("Buy(Order)", "Buy(stream Order)", "rpc p.Shop.Buy"),
        ("(stream Order)", "(Order)", "rpc p.Shop.Watch"),
        ("(stream Order)", "(stream Unused)", "rpc p.Shop.Watch"),
        ("Shop", "Store", "service p.Shop"),
        ("package p", "package q", "service p.Shop"),
    ] {
        let named = after_edit(from, to).expect_err(&format!("{from} became {to}"));
        assert!(named.iter().any(|line| line.starts_with(broken)), "{from} to {to}: {named:?}");
    }
    let moved = extend(&sample_record(), &compile("b.proto", SAMPLE)).unwrap_err();
    assert!(moved.contains(&"message p.Order in a.proto".into()));
}

#[test]
fn additions_pass_and_are_then_held_to() {
    for (before, addition) in [
        ("uint64 id", "optional bool urgent = 7;"),
        ("string user", "string guest = 7;"),
        ("LARGE", "MEDIUM = 2;"),
        ("rpc Buy", "rpc Return(Order) returns (Unused);"),
        ("message Order", "message Refund {}"),
        ("message Order", "enum Colour { RED = 0; }"),
        ("message Order", "service Desk {}"),
    ] {
        let record = after_edit(before, &format!("{addition} {before}")).expect(addition);
        assert!(extend(&record, &compile("a.proto", SAMPLE)).is_err(), "{addition}");
    }
}
