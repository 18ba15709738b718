#include "graph/negotiation/messages.h"

#include "hlo/ir/error.h"

namespace podling::graph {
namespace {

struct Writer {
  void operator()(auto... fields) { (add(fields), ...); }
  void add(auto number) { words.push_back(static_cast<int64_t>(number)); }
  void add(const SharedView& it) { (*this)(it.collective, it.offset, it.is_aligned); }
  void add(const Request::Need& need) { (*this)(need.position, need.replicas); }
  template <typename T>
  void add(const std::vector<T>& list) {
    add(list.size());
    for (const T& it : list) add(it);
  }

  Words words;
};

struct Reader {
  void operator()(auto&... fields) { (take(fields), ...); }
  template <typename T>
  void take(T& number) {
    number = static_cast<T>(words.at(next++));
  }
  void take(SharedView& it) { (*this)(it.collective, it.offset, it.is_aligned); }
  void take(Request::Need& need) { (*this)(need.position, need.replicas); }
  template <typename T>
  void take(std::vector<T>& list) {
    size_t size = 0;
    take(size);
    hlo::require(size <= words.size(), "a message between replicas is damaged");
    list.resize(size);
    for (T& it : list) take(it);
  }

  const Words& words;
  size_t next = 0;
};

void visit_request(auto& it, auto& visit) {
  visit(it.kind, it.replica, it.replica_count, it.generation, it.runs, it.is_shared, it.tail,
        it.collectives, it.ancestry, it.needs, it.views, it.id, it.peer, it.channel, it.type);
}

void visit_response(auto& it, auto& visit) {
  visit(it.kind, it.id, it.count, it.is_whole, it.views, it.replicas);
}

}  // namespace

Request Request::decode(const Words& words) {
  Request request;
  Reader reader{words};
  visit_request(request, reader);
  return request;
}

Words Request::encode() const {
  Writer writer;
  visit_request(*this, writer);
  return writer.words;
}

Response Response::decode(const Words& words) {
  Response response;
  Reader reader{words};
  visit_response(response, reader);
  return response;
}

Words Response::encode() const {
  Writer writer;
  visit_response(*this, writer);
  return writer.words;
}

}  // namespace podling::graph
