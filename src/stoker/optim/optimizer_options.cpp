#include "stoker/optimizer_options.h"

namespace stoker::options {

const OptionTable<AdamW>& AdamW::options() {
  static const OptionTable<AdamW> table{
      {"lr", &AdamW::lr, at_least(0)},
      {"betas", &AdamW::betas, below_one()},
      {"eps", &AdamW::eps, at_least(0)},
      {"weight_decay", &AdamW::weight_decay, at_least(0)},
      {"state_bits", &AdamW::state_bits, one_of({int64_t{32}, int64_t{8}})},
      {"amsgrad", &AdamW::amsgrad},
      {"maximize", &AdamW::maximize},
      {"decoupled_weight_decay", &AdamW::decoupled_weight_decay}};
  return table;
}

const OptionTable<Lion>& Lion::options() {
  static const OptionTable<Lion> table{{"lr", &Lion::lr, at_least(0)},
                                       {"betas", &Lion::betas, below_one()},
                                       {"weight_decay", &Lion::weight_decay, at_least(0)},
                                       {"maximize", &Lion::maximize}};
  return table;
}

const OptionTable<SGD>& SGD::options() {
  static const OptionTable<SGD> table{{"lr", &SGD::lr, at_least(0)},
                                      {"momentum", &SGD::momentum, at_least(0)},
                                      {"dampening", &SGD::dampening, between(0, 1)},
                                      {"weight_decay", &SGD::weight_decay, at_least(0)},
                                      {"nesterov", &SGD::nesterov},
                                      {"maximize", &SGD::maximize}};
  return table;
}

void SGD::check_together() const {
  TORCH_CHECK_VALUE(!nesterov || (momentum > 0 && dampening == 0),
                    "nesterov needs a momentum and no dampening, but got momentum=", momentum,
                    " and dampening=", dampening);
}

const OptionTable<RMSProp>& RMSProp::options() {
  static const OptionTable<RMSProp> table{{"lr", &RMSProp::lr, at_least(0)},
                                          {"alpha", &RMSProp::alpha, below_one()},
                                          {"eps", &RMSProp::eps, at_least(0)},
                                          {"weight_decay", &RMSProp::weight_decay, at_least(0)},
                                          {"momentum", &RMSProp::momentum, at_least(0)},
                                          {"centered", &RMSProp::centered},
                                          {"maximize", &RMSProp::maximize}};
  return table;
}

const OptionTable<Adafactor>& Adafactor::options() {
  static const OptionTable<Adafactor> table{{"lr", &Adafactor::lr, at_least(0)},
                                            {"beta2_decay", &Adafactor::beta2_decay, at_most(0)},
                                            {"eps", &Adafactor::eps, at_least(0)},
                                            {"d", &Adafactor::d, at_least(1)},
                                            {"weight_decay", &Adafactor::weight_decay, at_least(0)},
                                            {"maximize", &Adafactor::maximize}};
  return table;
}

void Adafactor::check_together() const {
  TORCH_CHECK_VALUE(eps[1], "the second entry of eps must be a number, but got None");
}

const OptionTable<Muon>& Muon::options() {
  static const OptionTable<Muon> table{
      {"lr", &Muon::lr, at_least(0)},
      {"weight_decay", &Muon::weight_decay, at_least(0)},
      {"momentum", &Muon::momentum, below_one()},
      {"nesterov", &Muon::nesterov},
      {"ns_coefficients", &Muon::ns_coefficients, between(-100, 100)},
      {"eps", &Muon::eps, above(0)},
      {"ns_steps", &Muon::ns_steps, between(0, 99)},
      {"adjust_lr_fn", &Muon::adjust_lr_fn,
       one_of({std::monostate(), "original", "match_rms_adamw", "spectral_unclamped"})},
      {"use_muon", &Muon::use_muon},
      {"adamw_betas", &Muon::adamw_betas, below_one()},
      {"adamw_eps", &Muon::adamw_eps, at_least(0)}};
  return table;
}

}  // namespace stoker::options
