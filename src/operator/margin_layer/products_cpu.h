// The layer's three products when the weight is by far their largest operand.
//
// Each thread walks its share of the classes in blocks that stay in L2. The weight then comes from
// memory once in a pass, while the block before is being multiplied. The general GEMM would wait
// for it, and read it once for each product.
#pragma once

#include "kernel/cpu/class_blocks.h"
#include "kernel/cpu/copy.h"
#include "kernel/cpu/rows.h"

namespace mxop::MXOP_TARGET {

template <class T>
class LayerInBlocks {
 public:
  // Beyond this size, the data and a block no longer fit the caches together.
  static bool Suits(const Matrix<T>& data, const Matrix<T>& weight) {
    constexpr Index kLargest = 1024;
    return std::min(data.rows, data.cols) > 0 && std::max(data.rows, data.cols) <= kLargest &&
           weight.rows >= std::max(kCentresInBlock, data.rows);
  }

  LayerInBlocks(const Matrix<T>& data, const Matrix<T>& weight, const Device& device)
      : data_(data),
        weight_(weight),
        device_(device),
        blocks_(weight.rows, kCentresInBlock, 1.0 * CeilDiv(data.rows, kLanes<T>) * weight.cols,
                device) {}

  void Forward(const Result<cpu, 2, T>& output) const {
    const Scratch scratch =
        TakeScratch(PackedSize<T>(data_.cols, data_.rows), kCentresInBlock, data_.rows, 0);
    const Panels<T> data = Pack(data_.Transposed(), scratch.packed_data);
    ForEachBlock(scratch, [&](Range classes, Range next, const ThreadScratch& own) {
      const Matrix<T> products = own.block.Rows(0, classes.size());
      Multiply(RowsOf(weight_, classes), data, products, {}, {MemoryOf(RowsOf(weight_, next))});
      CopyMatrix(products.Transposed(), AsMatrix(output.tensor).Cols(classes.begin, classes.size()),
                 Update<T>::AddIf(output.adds()));
    });
  }

  void Backward(const Matrix<T>& output_grad, const Result<cpu, 2, T>& data_grad,
                const Result<cpu, 2, T>& weight_grad) const {
    const Scratch scratch = TakeScratch(PackedSize<T>(data_.rows, data_.cols), data_.rows,
                                        kCentresInBlock, data_grad.wanted() ? data_.cols : 0);
    const Panels<T> data = Pack(data_, scratch.packed_data);
    for (const ThreadScratch& own : scratch.threads) Fill(own.data_grad, T{0});
    ForEachBlock(scratch, [&](Range classes, Range next, const ThreadScratch& own) {
      const Matrix<T> grads = own.block.Cols(0, classes.size());
      CopyMatrix(output_grad.Cols(classes.begin, classes.size()), grads);
      const Span next_weight = data_grad.wanted() ? MemoryOf(RowsOf(weight_, next)) : Span{};
      const auto target = [&] { return RowsOf(AsMatrix(weight_grad.tensor), classes); };
      if (data_grad.wanted()) {
        Multiply(grads, Pack(RowsOf(weight_, classes), own.packed_weight), own.data_grad,
                 Update<T>::Add(), {weight_grad.wanted() ? MemoryOf(target()) : next_weight});
      }
      if (weight_grad.wanted())
        Multiply(grads.Transposed(), data, target(), Update<T>::AddIf(weight_grad.adds()),
                 {next_weight});
    });
    for (int thread = 0; data_grad.wanted() && thread < blocks_.threads(); ++thread) {
      const ThreadScratch& own = scratch.threads[thread];
      CopyMatrix(own.data_grad, AsMatrix(data_grad.tensor), {data_grad.adds() || thread > 0});
    }
  }

 private:
  struct ThreadScratch {
    Matrix<T> block;  // The output's or its gradient's columns for one block of classes.
    T* packed_weight;
    Matrix<T> data_grad;  // Over this thread's classes.
  };

  struct Scratch {
    T* packed_data;
    std::vector<ThreadScratch> threads;
  };

  Scratch TakeScratch(Index packed_size, Index block_rows, Index block_cols,
                      Index grad_cols) const {
    return CarveWorkspace(device_, [&](Arena& arena) {
      return Scratch{arena.Take<T>(packed_size),
                     ForEachThread(arena, blocks_.threads(), [&](Arena& own) {
                       return ThreadScratch{own.TakeMatrix<T>(block_rows, block_cols),
                                            own.Take<T>(PackedSize<T>(kCentresInBlock, grad_cols)),
                                            own.TakeMatrix<T>(data_.rows, grad_cols)};
                     })};
    });
  }

  // Calls body(classes, next, scratch). `next` is the thread's block after, if any.
  template <class Body>
  void ForEachBlock(const Scratch& scratch, const Body& body) const {
    Parallel(blocks_.threads(), [&](int thread) {
      blocks_.ForEach(
          thread, [&](Range classes, Range next) { body(classes, next, scratch.threads[thread]); });
    });
  }

  const Matrix<T> data_, weight_;
  const Device& device_;
  const ClassBlocks blocks_;
};

}  // namespace mxop::MXOP_TARGET
