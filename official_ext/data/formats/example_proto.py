"""`tf.train.Example` as a protobuf message of our own, so that reading one does not import TensorFlow."""

from google.protobuf import descriptor_pb2, message_factory, text_format

_SCHEMA = """
    name: "example.proto"
    syntax: "proto3"
    message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
    message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
    message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
    message_type {
        name: "Feature"
        oneof_decl { name: "kind" }
        field { name: "bytes_list" number: 1 type_name: ".Bytes" oneof_index: 0 }
        field { name: "float_list" number: 2 type_name: ".Floats" oneof_index: 0 }
        field { name: "int64_list" number: 3 type_name: ".Integers" oneof_index: 0 }
    }
    message_type {
        name: "Features"
        field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Features.FeatureEntry" }
        nested_type {
            name: "FeatureEntry"
            options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING }
            field { name: "value" number: 2 type_name: ".Feature" }
        }
    }
    message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""

Example = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Example"]
