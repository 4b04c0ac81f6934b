// Package catalog has what LLM servers say of themselves: their lists of models and their slots.
//
// It parses and merges those, decides when a server is asked again, and remembers the lists on disk. It sends no request itself.
package catalog

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

const (
	// MaxList is the size of the longest list of models that is read.
	MaxList = 4 << 20
	// MaxName is the length of the longest name of a model.
	MaxName = 512
)

// Name gives one spelling to the names that servers take for one model.
func Name(name string) string {
	name = strings.ToLower(name)
	// The first is Gemini's, and the others are the parts that Ollama fills in.
	for _, prefix := range [...]string{"models/", "registry.ollama.ai/", "library/"} {
		name = strings.TrimPrefix(name, prefix)
	}
	return strings.TrimSuffix(name, ":latest")
}

// List is one server's list of models. It is immutable, and a nil List has no models.
type List struct {
	// Listed has the names that the server shows, sorted.
	Listed []string
	// Digest is equal for lists with the same Names.
	Digest uint64
	// modelOf has every name that the server takes, with the model that has to be in memory for it.
	modelOf map[string]string
	// hasSeveralModels is false if all names are aliases or adapters of one model.
	hasSeveralModels bool
	// takesAnyAdapter is set for SGLang, which takes "base:adapter" and did not always list its adapters.
	takesAnyAdapter bool
	// owner is the first "owned_by", or "".
	owner   string
	entries []routerEntry
}

// entry is an element of a list, with the fields of all the forms that servers use.
type entry struct {
	// OpenAI and Anthropic have ID, Ollama has Name, and LM Studio's own API has Key.
	ID, Name, Key string
	// Aliases is llama-server's. Variants and Instances are LM Studio's.
	Aliases, Variants []string
	Instances         []struct{ ID string } `json:"loaded_instances"`
	// Parent is the base model of a LoRA adapter. Root is the model's path, which vLLM's names for one model have in common.
	Parent, Root string
	Owner        string `json:"owned_by"`
	Status       routerStatus
}

func (e *entry) id() string { return cmp.Or(e.ID, e.Name, e.Key) }

func (e *entry) names() []string {
	names := slices.Concat([]string{e.id()}, e.Aliases, e.Variants)
	for _, instance := range e.Instances {
		names = append(names, instance.ID)
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" || len(name) > MaxName })
}

// decode reports whether a text is JSON. It skips a field of another type, since servers use some names for different things.
func decode(text []byte, into any) bool {
	err := json.Unmarshal(text, into)
	_, isOtherType := errors.AsType[*json.UnmarshalTypeError](err)
	return err == nil || isOtherType
}

// ParseList returns nil for a text that is no list of models.
func ParseList(text []byte) *List {
	var parsed struct {
		Object       string
		Data, Models []entry
	}
	// An Ollama with no models yet has null for its data.
	if !decode(text, &parsed) || parsed.Data == nil && parsed.Models == nil && parsed.Object != "list" {
		return nil
	}
	// llama-server has both fields, and more detail in the one that comes last here.
	entries := slices.Concat(parsed.Models, parsed.Data)
	list := newList(entries)
	if len(entries) > 0 && len(list.Listed) == 0 {
		// It is in a form that is not known here, which does not mean that the server has no models.
		return nil
	}
	return list
}

func newList(entries []entry) *List {
	l := &List{Listed: []string{}, modelOf: map[string]string{}}
	rootOf := map[string]string{}
	for _, e := range entries {
		rootOf[e.id()] = e.Root
	}
	for _, e := range entries {
		base := cmp.Or(e.Parent, e.id())
		model := Name(cmp.Or(rootOf[base], base))
		for _, name := range e.names() {
			l.Listed = append(l.Listed, Name(name))
			l.modelOf[Name(name)] = model
			if e.Parent != "" {
				l.modelOf[Name(e.Parent+":"+name)] = model
			}
		}
		l.owner = cmp.Or(l.owner, e.Owner)
		l.takesAnyAdapter = l.takesAnyAdapter || e.Owner == "sglang"
		if e.ID != "" {
			l.entries = append(l.entries, routerEntry{id: e.ID, isLoaded: e.Status.Value == "loaded", slots: e.Status.slots()})
		}
	}
	slices.Sort(l.Listed)
	l.Listed = slices.Compact(l.Listed)
	l.Digest = digestOf(l.Names())
	l.hasSeveralModels = len(slices.Compact(slices.Sorted(maps.Values(l.modelOf)))) > 1
	return l
}

func digestOf(sortedNames []string) uint64 {
	return xxhash.Sum64String(strings.Join(sortedNames, "\x00"))
}

// Names returns all names that the server takes, sorted.
func (l *List) Names() []string { return slices.Sorted(maps.Keys(l.modelOf)) }

// Has reports whether the server takes a name.
func (l *List) Has(name string) bool { return l.ModelOf(name) != "" }

// ModelOf returns the model that a name is an alias or an adapter of, or "" if the server does not take the name.
func (l *List) ModelOf(name string) string {
	if l == nil {
		return ""
	}
	return l.modelOf[name]
}

// HasSeveralModels reports whether the server may have to unload one model for another.
func (l *List) HasSeveralModels() bool { return l != nil && l.hasSeveralModels }

// llamaOwner is what llama-server gives as the owner of its models.
const llamaOwner = "llamacpp"

// MayBeOfLlamaServer is false if the list shows that it comes from another kind of server.
func (l *List) MayBeOfLlamaServer() bool {
	return l != nil && len(l.Listed) > 0 && (l.owner == llamaOwner || l.owner == "")
}

// HasBaseOf reports whether a name is "base:adapter" on a server that has the base, and that refuses an adapter which it lacks.
func (l *List) HasBaseOf(name string) bool {
	base, _, hasAdapter := strings.Cut(name, ":")
	return hasAdapter && l.Has(base) && l.takesAnyAdapter
}
