module @step {
  func.func public @main(%arg0: tensor<2xf32> {jax.arg_info = "bias"}, %arg1: tensor<3x2xbf16> {jax.arg_info = "table.weight"}, %arg2: tensor<i64> {jax.arg_info = "calls"}, %arg3: tensor<3xi64> {jax.arg_info = "args[0]"}) -> (tensor<3x2xf32>, tensor<6xf32>, tensor<i64>, tensor<i64>, tensor<i64>) {
    %c = stablehlo.constant dense<-1> : tensor<i64>
    %c_0 = stablehlo.constant dense<6> : tensor<i32>
    %c_1 = stablehlo.constant dense<3> : tensor<i32>
    %c_2 = stablehlo.constant dense<2> : tensor<i32>
    %c_3 = stablehlo.constant dense<1> : tensor<i32>
    %c_4 = stablehlo.constant dense<0> : tensor<i32>
    %c_5 = stablehlo.constant dense<1> : tensor<i64>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %c_6 = stablehlo.constant dense<0> : tensor<i64>
    %0 = stablehlo.convert %arg3 : (tensor<3xi64>) -> tensor<3xi32>
    %1 = stablehlo.reshape %0 : (tensor<3xi32>) -> tensor<3x1xi32>
    %2 = "stablehlo.gather"(%arg1, %1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 2>}> : (tensor<3x2xbf16>, tensor<3x1xi32>) -> tensor<3x2xbf16>
    %3 = stablehlo.convert %2 : (tensor<3x2xbf16>) -> tensor<3x2xf32>
    %4 = stablehlo.add %arg2, %c_5 : tensor<i64>
    %5 = stablehlo.composite "chlo.erf" %3 {decomposition = @chlo.erf.impl, version = 1 : i32} : (tensor<3x2xf32>) -> tensor<3x2xf32>
    %6 = stablehlo.broadcast_in_dim %arg0, dims = [1] : (tensor<2xf32>) -> tensor<3x2xf32>
    %7 = stablehlo.add %5, %6 : tensor<3x2xf32>
    %8 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<3x2xf32>
    %9 = stablehlo.compare GT, %3, %8, FLOAT : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xi1>
    %10 = stablehlo.convert %9 : (tensor<3x2xi1>) -> tensor<3x2xi64>
    %11 = stablehlo.broadcast_in_dim %c_6, dims = [] : (tensor<i64>) -> tensor<3x2xi64>
    %12 = stablehlo.compare NE, %10, %11, SIGNED : (tensor<3x2xi64>, tensor<3x2xi64>) -> tensor<3x2xi1>
    %13 = stablehlo.convert %12 : (tensor<3x2xi1>) -> tensor<3x2xi64>
    %14 = stablehlo.reduce(%13 init: %c_6) applies stablehlo.add across dimensions = [0, 1] : (tensor<3x2xi64>, tensor<i64>) -> tensor<i64>
    %15 = stablehlo.reshape %9 : (tensor<3x2xi1>) -> tensor<6xi1>
    %16 = stablehlo.convert %15 : (tensor<6xi1>) -> tensor<6xi32>
    %17 = "stablehlo.reduce_window"(%16, %c_4) <{padding = dense<[[5, 0]]> : tensor<1x2xi64>, window_dimensions = array<i64: 6>}> ({
    ^bb0(%arg4: tensor<i32>, %arg5: tensor<i32>):
      %65 = stablehlo.add %arg4, %arg5 : tensor<i32>
      stablehlo.return %65 : tensor<i32>
    }) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %18 = stablehlo.reshape %17 : (tensor<6xi32>) -> tensor<3x2xi32>
    %19 = stablehlo.reshape %18 : (tensor<3x2xi32>) -> tensor<6xi32>
    %20 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %21 = stablehlo.reshape %19 : (tensor<6xi32>) -> tensor<6x1xi32>
    %22 = stablehlo.broadcast_in_dim %c_3, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %23 = "stablehlo.scatter"(%20, %21, %22) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
    ^bb0(%arg4: tensor<i32>, %arg5: tensor<i32>):
      %65 = stablehlo.add %arg4, %arg5 : tensor<i32>
      stablehlo.return %65 : tensor<i32>
    }) : (tensor<6xi32>, tensor<6x1xi32>, tensor<6xi32>) -> tensor<6xi32>
    %24 = "stablehlo.reduce_window"(%23, %c_4) <{padding = dense<[[5, 0]]> : tensor<1x2xi64>, window_dimensions = array<i64: 6>}> ({
    ^bb0(%arg4: tensor<i32>, %arg5: tensor<i32>):
      %65 = stablehlo.add %arg4, %arg5 : tensor<i32>
      stablehlo.return %65 : tensor<i32>
    }) : (tensor<6xi32>, tensor<i32>) -> tensor<6xi32>
    %25 = stablehlo.reshape %24 : (tensor<6xi32>) -> tensor<6x1xi32>
    %26 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %27 = stablehlo.divide %25, %26 : tensor<6x1xi32>
    %28 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %29 = stablehlo.remainder %27, %28 : tensor<6x1xi32>
    %30 = stablehlo.broadcast_in_dim %c_3, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %31 = stablehlo.divide %25, %30 : tensor<6x1xi32>
    %32 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %33 = stablehlo.remainder %31, %32 : tensor<6x1xi32>
    %34 = stablehlo.concatenate %29, %33, dim = 1 : (tensor<6x1xi32>, tensor<6x1xi32>) -> tensor<6x2xi32>
    %35 = stablehlo.convert %34 : (tensor<6x2xi32>) -> tensor<6x2xi64>
    %36 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<6x1xi32>
    %37 = stablehlo.compare LT, %25, %36, SIGNED : (tensor<6x1xi32>, tensor<6x1xi32>) -> tensor<6x1xi1>
    %38 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i64>) -> tensor<6x2xi64>
    %39 = stablehlo.broadcast_in_dim %37, dims = [0, 1] : (tensor<6x1xi1>) -> tensor<6x2xi1>
    %40 = stablehlo.select %39, %35, %38 : tensor<6x2xi1>, tensor<6x2xi64>
    %41 = stablehlo.broadcast_in_dim %c_6, dims = [] : (tensor<i64>) -> tensor<6x2xi64>
    %42 = stablehlo.compare LT, %40, %41, SIGNED : (tensor<6x2xi64>, tensor<6x2xi64>) -> tensor<6x2xi1>
    %43 = stablehlo.broadcast_in_dim %c_6, dims = [] : (tensor<i64>) -> tensor<6x2xi64>
    %44 = stablehlo.select %42, %43, %40 : tensor<6x2xi1>, tensor<6x2xi64>
    %45 = stablehlo.slice %44 [0:6, 0:1] : (tensor<6x2xi64>) -> tensor<6x1xi64>
    %46 = stablehlo.reshape %45 : (tensor<6x1xi64>) -> tensor<6xi64>
    %47 = stablehlo.slice %44 [0:6, 1:2] : (tensor<6x2xi64>) -> tensor<6x1xi64>
    %48 = stablehlo.reshape %47 : (tensor<6x1xi64>) -> tensor<6xi64>
    %49 = stablehlo.convert %46 : (tensor<6xi64>) -> tensor<6xi32>
    %50 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %51 = stablehlo.add %49, %50 : tensor<6xi32>
    %52 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %53 = stablehlo.compare LT, %49, %52, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %54 = stablehlo.select %53, %51, %49 : tensor<6xi1>, tensor<6xi32>
    %55 = stablehlo.convert %48 : (tensor<6xi64>) -> tensor<6xi32>
    %56 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %57 = stablehlo.add %55, %56 : tensor<6xi32>
    %58 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<6xi32>
    %59 = stablehlo.compare LT, %55, %58, SIGNED : (tensor<6xi32>, tensor<6xi32>) -> tensor<6xi1>
    %60 = stablehlo.select %59, %57, %55 : tensor<6xi1>, tensor<6xi32>
    %61 = stablehlo.reshape %54 : (tensor<6xi32>) -> tensor<6x1xi32>
    %62 = stablehlo.reshape %60 : (tensor<6xi32>) -> tensor<6x1xi32>
    %63 = stablehlo.concatenate %61, %62, dim = 1 : (tensor<6x1xi32>, tensor<6x1xi32>) -> tensor<6x2xi32>
    %64 = "stablehlo.gather"(%3, %63) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0, 1], start_index_map = [0, 1], index_vector_dim = 1>, slice_sizes = array<i64: 1, 1>}> : (tensor<3x2xf32>, tensor<6x2xi32>) -> tensor<6xf32>
    return %7, %64, %4, %4, %14 : tensor<3x2xf32>, tensor<6xf32>, tensor<i64>, tensor<i64>, tensor<i64>
  }
  func.func private @chlo.erf.impl(%arg0: tensor<3x2xf32>) -> tensor<3x2xf32> {
    %cst = stablehlo.constant dense<1.000000e+00> : tensor<3x2xf32>
    %cst_0 = stablehlo.constant dense<-1.000000e+00> : tensor<3x2xf32>
    %cst_1 = stablehlo.constant dense<-0.0142647391> : tensor<3x2xf32>
    %cst_2 = stablehlo.constant dense<-0.00737332925> : tensor<3x2xf32>
    %cst_3 = stablehlo.constant dense<-0.00168282702> : tensor<3x2xf32>
    %cst_4 = stablehlo.constant dense<-2.13374049E-4> : tensor<3x2xf32>
    %cst_5 = stablehlo.constant dense<-1.45660715E-5> : tensor<3x2xf32>
    %cst_6 = stablehlo.constant dense<-0.0160960332> : tensor<3x2xf32>
    %cst_7 = stablehlo.constant dense<-2.954600e-03> : tensor<3x2xf32>
    %cst_8 = stablehlo.constant dense<-7.34990637E-4> : tensor<3x2xf32>
    %cst_9 = stablehlo.constant dense<-5.69250624E-5> : tensor<3x2xf32>
    %cst_10 = stablehlo.constant dense<-2.10102394E-6> : tensor<3x2xf32>
    %cst_11 = stablehlo.constant dense<2.77068146E-8> : tensor<3x2xf32>
    %cst_12 = stablehlo.constant dense<-2.72614237E-10> : tensor<3x2xf32>
    %cst_13 = stablehlo.constant dense<-4.000000e+00> : tensor<3x2xf32>
    %cst_14 = stablehlo.constant dense<4.000000e+00> : tensor<3x2xf32>
    %0 = stablehlo.clamp %cst_13, %arg0, %cst_14 : tensor<3x2xf32>
    %1 = stablehlo.multiply %0, %0 : tensor<3x2xf32>
    %2 = stablehlo.multiply %cst_12, %1 : tensor<3x2xf32>
    %3 = stablehlo.add %2, %cst_11 : tensor<3x2xf32>
    %4 = stablehlo.multiply %3, %1 : tensor<3x2xf32>
    %5 = stablehlo.add %4, %cst_10 : tensor<3x2xf32>
    %6 = stablehlo.multiply %5, %1 : tensor<3x2xf32>
    %7 = stablehlo.add %6, %cst_9 : tensor<3x2xf32>
    %8 = stablehlo.multiply %7, %1 : tensor<3x2xf32>
    %9 = stablehlo.add %8, %cst_8 : tensor<3x2xf32>
    %10 = stablehlo.multiply %9, %1 : tensor<3x2xf32>
    %11 = stablehlo.add %10, %cst_7 : tensor<3x2xf32>
    %12 = stablehlo.multiply %11, %1 : tensor<3x2xf32>
    %13 = stablehlo.add %12, %cst_6 : tensor<3x2xf32>
    %14 = stablehlo.multiply %cst_5, %1 : tensor<3x2xf32>
    %15 = stablehlo.add %14, %cst_4 : tensor<3x2xf32>
    %16 = stablehlo.multiply %15, %1 : tensor<3x2xf32>
    %17 = stablehlo.add %16, %cst_3 : tensor<3x2xf32>
    %18 = stablehlo.multiply %17, %1 : tensor<3x2xf32>
    %19 = stablehlo.add %18, %cst_2 : tensor<3x2xf32>
    %20 = stablehlo.multiply %19, %1 : tensor<3x2xf32>
    %21 = stablehlo.add %20, %cst_1 : tensor<3x2xf32>
    %22 = stablehlo.multiply %0, %13 : tensor<3x2xf32>
    %23 = stablehlo.divide %22, %21 : tensor<3x2xf32>
    %24 = stablehlo.clamp %cst_0, %23, %cst : tensor<3x2xf32>
    return %24 : tensor<3x2xf32>
  }
}
