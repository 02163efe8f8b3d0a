//! Gathers rows into columns, and writes them a row group at a time.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::Output;

/// A row group is held in memory until it reaches either size.
const GROUP_ROWS: usize = 120 << 10;
const GROUP_TEXT_BYTES: usize = 32 << 20;

/// `None` is null.
pub enum Cell<'a> {
    Number(Option<u64>),
    Bytes(Option<&'a [u8]>),
}

impl Cell<'_> {
    pub fn text(text: &str) -> Cell<'_> {
        Cell::Bytes(Some(text.as_bytes()))
    }
}

/// It has either numbers or text.
#[derive(Clone, Default)]
struct Column {
    /// For each row, 1 if it has a value and 0 if it is null.
    present: Vec<i16>,
    numbers: Vec<i64>,
    text: Vec<u8>,
    texts: Vec<Range<u32>>,
}

pub struct Columns {
    file: SerializedFileWriter<Output>,
    columns: Vec<Column>,
    rows: usize,
    text_bytes: usize,
}

impl Columns {
    /// Every column of `schema` is `int64` or `binary`.
    pub fn new(out: Output, schema: &str) -> io::Result<Columns> {
        let schema = parse_message_type(schema).map_err(io_error)?;
        // Older Spark reads neither LZ4_RAW nor, in its quick reader, the delta encodings.
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        // Ids and times differ little from row to row, and would only fill a dictionary.
        let fields = schema.get_fields();
        for field in
            fields.iter().filter(|it| it.get_physical_type() == parquet::basic::Type::INT64)
        {
            properties = properties.set_column_dictionary_enabled(field.name().into(), false);
        }
        let columns = vec![Column::default(); fields.len()];
        let file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build()));
        Ok(Columns { file: file.map_err(io_error)?, columns, rows: 0, text_bytes: 0 })
    }

    pub fn push(&mut self, row: &[Cell<'_>]) -> io::Result<()> {
        for (column, cell) in self.columns.iter_mut().zip(row) {
            column.present.push(i16::from(!matches!(cell, Cell::Number(None) | Cell::Bytes(None))));
            match *cell {
                Cell::Number(number) => column.numbers.extend(number.map(u64::cast_signed)),
                Cell::Bytes(None) => {}
                Cell::Bytes(Some(bytes)) => {
                    let start = column.text.len() as u32;
                    column.text.extend_from_slice(bytes);
                    column.texts.push(start..column.text.len() as u32);
                    self.text_bytes += bytes.len();
                }
            }
        }
        self.rows += 1;
        if self.rows >= GROUP_ROWS || self.text_bytes >= GROUP_TEXT_BYTES {
            self.write_group().map_err(io_error)?;
        }
        Ok(())
    }

    /// Ends the file, with one entry of metadata.
    pub fn finish(&mut self, key: &str, value: String) -> io::Result<()> {
        if self.rows > 0 {
            self.write_group().map_err(io_error)?;
        }
        self.file.append_key_value_metadata(KeyValue::new(key.into(), value));
        self.file.finish().map_err(io_error)?;
        self.file.inner_mut().flush()
    }

    fn write_group(&mut self) -> Result<(), ParquetError> {
        self.rows = 0;
        self.text_bytes = 0;
        let mut group = self.file.next_row_group()?;
        for column in &mut self.columns {
            let Column { present, numbers, text, texts } = std::mem::take(column);
            let Some(mut writer) = group.next_column()? else { break };
            match writer.untyped() {
                ColumnWriter::Int64ColumnWriter(writer) => {
                    writer.write_batch(&numbers, Some(&present), None)?;
                }
                ColumnWriter::ByteArrayColumnWriter(writer) => {
                    let text = ByteArray::from(text);
                    let slice = |range: Range<u32>| text.slice(range.start as usize, range.len());
                    let values: Vec<_> = texts.into_iter().map(slice).collect();
                    writer.write_batch(&values, Some(&present), None)?;
                }
                _ => return Err(ParquetError::NYI("a column of another type".into())),
            }
            writer.close()?;
        }
        group.close().map(drop)
    }
}

/// Keeps the kind of an error from the output, so that a closed pipe is still known for one.
fn io_error(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |io| *io),
        other => io::Error::other(other),
    }
}
