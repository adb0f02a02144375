// logits [tokens, experts] -> ids and weights [tokens, top_k], best first. Tokens are independent; see rule.cuh.
#pragma once

#include "common/grid.cuh"
#include "routing/rule.cuh"

namespace moe {

template <class R>
struct Route {
  struct Args {
    RuleArgs rule;
    int* ids;
    float* weights;
    int leads;  // see `Early`
  };

  static MOE_DEVICE void run(const Args& args) {
    using Router = Rule<R>;
    if (args.leads) wait_for_previous_kernel();
    follow_previous_kernel();
    const auto [token, writes] = RoutedToken(R::kLanes, args.rule.tokens);
    int ids[Router::kPicks];
    float weights[Router::kPicks];
    Router::top_k(args.rule, token, ids, weights, [](int, int) {});
    Router::weigh(args.rule, weights, Router::is_rank);
#pragma unroll
    for (int i = 0; i < Router::kPicks; ++i) {
      if (!writes || !Router::is_rank(i)) continue;
      const int slot = token * R::kTopK + Router::index(i);
      args.ids[slot] = ids[i];
      args.weights[slot] = weights[i];
    }
  }
};

}  // namespace moe
