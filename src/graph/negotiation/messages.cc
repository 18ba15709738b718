#include "graph/negotiation/messages.h"

#include "hlo/ir/error.h"

namespace podling::graph {
namespace {

// Goes through a message's fields. It writes them to its words, or reads them from those.
struct Archive {
  void operator()(auto&... fields) { (visit(fields), ...); }

  template <typename T>
  void visit(T& number) {
    if (writes) words.push_back(static_cast<int64_t>(number));
    number = static_cast<T>(words.at(next++));
  }
  template <typename T>
  void visit(std::vector<T>& list) {
    size_t size = list.size();
    visit(size);
    hlo::require(writes || size <= words.size(), "a message between replicas is damaged");
    list.resize(size);
    for (T& it : list) visit(it);
  }
  void visit(SharedView& it) { (*this)(it.collective, it.offset, it.is_aligned); }
  void visit(Request::Need& it) { (*this)(it.position, it.replicas); }
  void visit(Request& it) {
    (*this)(it.kind, it.replica, it.replica_count, it.generation, it.runs, it.is_shared, it.tail,
            it.collectives, it.ancestry, it.needs, it.views, it.id, it.peer, it.channel, it.type);
  }
  void visit(Response& it) {
    (*this)(it.kind, it.id, it.count, it.is_whole, it.views, it.replicas);
  }

  bool writes = false;
  Words words;
  size_t next = 0;
};

template <typename Message>
Message read(const Words& words) {
  Message message;
  Archive{.words = words}(message);
  return message;
}

Words write(auto message) {
  Archive archive{.writes = true};
  archive(message);
  return std::move(archive.words);
}

}  // namespace

Request Request::decode(const Words& words) { return read<Request>(words); }
Words Request::encode() const { return write(*this); }
Response Response::decode(const Words& words) { return read<Response>(words); }
Words Response::encode() const { return write(*this); }

}  // namespace podling::graph
