package catalog

import (
	"encoding/json"
	"net/url"
	"slices"
	"strconv"
)

// The query parameters with which Anthropic's API pages through a list.
const (
	AfterID  = "after_id"
	BeforeID = "before_id"
	Limit    = "limit"
)

// NextPage returns the AfterID of the page that follows one, or "" if it is the last.
func NextPage(text []byte) string {
	var page struct {
		HasMore bool   `json:"has_more"`
		LastID  string `json:"last_id"`
	}
	if !decode(text, &page) || !page.HasMore {
		return ""
	}
	return page.LastID
}

// item is an element of a list, with all that its server says of it.
type item struct {
	id  string
	raw json.RawMessage
}

// Merge joins lists, or the pages of one, with each model once. It returns nil if no text is a list.
// If the servers give their lists in pages, the result is the page that the query asks for, or else all in one page.
func Merge(texts [][]byte, query url.Values) []byte {
	var merged map[string]any
	items := map[string][]item{}
	seen := map[[2]string]bool{}
	isPaged := false
	for _, text := range texts {
		var fields map[string]json.RawMessage
		if ParseList(text) == nil || !decode(text, &fields) {
			continue
		}
		if merged == nil {
			merged = map[string]any{}
			for name, value := range fields {
				merged[name] = value
			}
		}
		isPaged = isPaged || fields["has_more"] != nil
		for _, field := range [...]string{"data", "models"} {
			for _, each := range parseItems(fields[field]) {
				if key := [2]string{field, each.id}; !seen[key] {
					seen[key] = true
					items[field] = append(items[field], each)
				}
			}
		}
	}
	if merged == nil {
		return nil
	}
	for field, all := range items {
		merged[field] = rawOf(all)
	}
	if isPaged {
		setPage(merged, items["data"], query)
	}
	text, _ := json.Marshal(merged)
	return text
}

func parseItems(array json.RawMessage) (items []item) {
	var elements []json.RawMessage
	decode(array, &elements)
	for _, raw := range elements {
		var e entry
		decode(raw, &e)
		items = append(items, item{id: e.id(), raw: raw})
	}
	return items
}

func rawOf(items []item) []json.RawMessage {
	elements := make([]json.RawMessage, len(items))
	for i, each := range items {
		elements[i] = each.raw
	}
	return elements
}

func setPage(list map[string]any, all []item, query url.Values) {
	page, hasMore := choosePage(all, query)
	list["data"] = rawOf(page)
	list["has_more"] = hasMore
	list["first_id"] = nil
	list["last_id"] = nil
	if len(page) > 0 {
		list["first_id"] = page[0].id
		list["last_id"] = page[len(page)-1].id
	}
}

// choosePage gives an empty page for an id that the list lacks, so that a client's loop ends.
func choosePage(all []item, query url.Values) (page []item, hasMore bool) {
	indexOf := func(id string) int { return slices.IndexFunc(all, func(each item) bool { return each.id == id }) }
	limit, err := strconv.Atoi(query.Get(Limit))
	if err != nil || limit < 1 {
		limit = len(all)
	}
	if id := query.Get(BeforeID); id != "" {
		before := all[:max(indexOf(id), 0)]
		return before[max(len(before)-limit, 0):], len(before) > limit
	}
	if id := query.Get(AfterID); id != "" {
		index := indexOf(id)
		if index < 0 {
			return nil, false
		}
		all = all[index+1:]
	}
	return all[:min(len(all), limit)], len(all) > limit
}
