// Two projections of one operand in one launch, whose weights are of two quantised types. In a Q4_K_M
// model, these are the queries and keys, and then the values.
//
// `first` and `second` each hold the direct product for their own type, so tiling, order and bytes are
// as there. The second's thread blocks start first, since its type is usually the wider.

KERNEL(first::THREADS) linear_paired(PRODUCT_ARGUMENTS, const char* second_weights, u32 second_outputs,
                                     void* second_out, u32 second_blocks) {
  SHARED union { first::Partial of_first[first::WAVES]; second::Partial of_second[second::WAVES]; } partials;
  SHARED float scales[first::BLOCK_ROWS];
  if (block_index() >= second_blocks) {
    const first::Corner at = first::corner(block_index() - second_blocks, rows, outputs);
    return first::multiply_directly(PRODUCT, at, operand, weights, ahead, lead, partials.of_first, scales);
  }
  outputs = second_outputs, out = second_out;
  const second::Corner at = second::corner(block_index(), rows, outputs);
  second::multiply_directly(PRODUCT, at, operand, second_weights, ahead, lead, partials.of_second, scales);
}
